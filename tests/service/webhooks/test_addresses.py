import asyncio
import socket
from ipaddress import ip_network

import pytest

from onnxsmith_service.webhooks.addresses import parse_webhook_url, resolve_allowed_addresses
from onnxsmith_service.webhooks.sender import post_delivery
from service.harness import assert_problem
from worker.assertions import raises_input_error

LOOPBACK_NETWORKS = [ip_network("127.0.0.1/32")]
# These are only returned by the mock resolver. No test connects to them.
NON_PUBLIC_ADDRESSES = (
    "127.0.0.2 10.1.2.3 172.16.0.9 192.168.1.9 169.254.7.7 100.64.0.9 0.0.0.0 224.0.0.9 "
    "::1 :: fe80::7 fd12::7 ::ffff:10.1.2.3 64:ff9b::a01:203 2002:a01:203::7"
).split()


@pytest.fixture
def dns_responses(monkeypatch):
    """Mock the resolver. Maps a host to a queue of address lists, of which each lookup pops one."""
    responses_by_host = {}

    def resolve_host(host, port, *_, **__):
        return [
            (socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP, "", (address, port or 0))
            for address in responses_by_host[host].pop(0)
        ]

    monkeypatch.setattr(socket, "getaddrinfo", resolve_host)
    return responses_by_host


@pytest.mark.local
def test_server_rejects_loopback_webhook_by_default(start_server, receiver):
    server = start_server(workers=0)
    for response in (
        server.http.post("/v1/webhooks", json={"url": receiver.url}),
        server.post_job(webhook_url=receiver.url),
    ):
        assert "ONNXSMITH_WEBHOOK_ALLOW" in assert_problem(response, 422)["hint"]
    assert server.list_blobs() == []
    assert receiver.requests == []


@pytest.mark.parametrize("address", NON_PUBLIC_ADDRESSES)
def test_resolve_allowed_addresses_rejects_non_public_address(dns_responses, address):
    dns_responses["hook.test"] = [[address]]
    url = parse_webhook_url("https://hook.test/")
    with raises_input_error("private_address"):
        resolve_allowed_addresses(url, LOOPBACK_NETWORKS)


def test_resolve_allowed_addresses_omits_disallowed_addresses(dns_responses):
    dns_responses["mixed.test"] = [["10.1.2.3", "127.0.0.1"]]
    url = parse_webhook_url("http://mixed.test")
    assert resolve_allowed_addresses(url, LOOPBACK_NETWORKS) == ["127.0.0.1"]


def test_post_delivery_connects_to_validated_address_without_second_lookup(dns_responses, receiver):
    dns_responses["hook.test"] = [["127.0.0.1"], ["127.0.0.1"]]
    host = f"hook.test:{receiver.port}"
    url = f"http://{host}/"
    with raises_input_error("private_address"):
        asyncio.run(post_delivery(url, {}, "{}", []))
    assert asyncio.run(post_delivery(url, {}, "{}", LOOPBACK_NETWORKS)).status_code == 204
    assert [request.headers["host"] for request in receiver.requests] == [host]


@pytest.mark.parametrize(
    "url", ["hook.test", "ftp://hook.test", "http://", "http://a:99999", "http://a..b"]
)
def test_parse_webhook_url_rejects_invalid_url(url):
    with raises_input_error("bad_webhook"):
        parse_webhook_url(url)
