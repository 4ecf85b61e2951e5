"""Validation of user-supplied webhook URLs against server-side request forgery (SSRF)."""

import socket
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

import httpx
from AntiSSRF import IPAddressRanges

from onnxsmith.common.errors import InputError
from onnxsmith_service.common.errors import ServiceErrorCode

type IpNetworks = Sequence[IPv4Network | IPv6Network]
type _IpAddress = IPv4Address | IPv6Address

_NON_PUBLIC_NETWORKS = [ip_network(cidr) for cidr in IPAddressRanges.recommended_latest]
_MAX_PORT = 65535


def parse_webhook_url(text: str) -> httpx.URL:
    """Parse `text`. Raises `InputError` unless it is an absolute HTTP or HTTPS URL."""
    with suppress(httpx.InvalidURL, ValueError):
        url = httpx.URL(text)
        has_valid_port = url.port is None or 0 <= url.port <= _MAX_PORT
        if url.scheme in ("http", "https") and url.host and has_valid_port:
            # The resolver encodes the host in the same way, and raises for an invalid one.
            url.raw_host.decode().encode("idna")
            return url
    # The message omits the URL, which may contain credentials.
    message = "The webhook's URL is not a valid http or https URL."
    hint = "Use an absolute URL, as in https://ci.example.com/hooks/onnxsmith."
    raise InputError(ServiceErrorCode.BAD_WEBHOOK, message, hint)


def resolve_allowed_addresses(url: httpx.URL, allowed_networks: IpNetworks) -> list[str]:
    """Resolve the host of `url` to its addresses that are public or in `allowed_networks`.

    Connect to these addresses directly, since a second lookup would permit DNS rebinding.

    Raises:
        InputError: None of the host's addresses is allowed.
        OSError: The host cannot be resolved.
    """
    records = socket.getaddrinfo(url.raw_host.decode(), None, type=socket.SOCK_STREAM)
    addresses = [_unmap_ipv4(ip_address(socket_address[0])) for *_, socket_address in records]
    allowed_addresses = [
        str(address)
        for address in dict.fromkeys(addresses)
        if _is_allowed(address, allowed_networks)
    ]
    if not allowed_addresses:
        message = f"The webhook's host '{url.host}' is a private, loopback or link-local address."
        hint = "List its network in ONNXSMITH_WEBHOOK_ALLOW on the server, as in 10.0.0.0/8."
        raise InputError(ServiceErrorCode.PRIVATE_ADDRESS, message, hint)
    return allowed_addresses


def _unmap_ipv4(address: _IpAddress) -> _IpAddress:
    if isinstance(address, IPv6Address) and address.ipv4_mapped:
        return address.ipv4_mapped
    return address


def _is_allowed(address: _IpAddress, allowed_networks: IpNetworks) -> bool:
    if any(address in network for network in allowed_networks):
        return True
    if address.is_reserved:
        return False
    return not any(address in network for network in _NON_PUBLIC_NETWORKS)
