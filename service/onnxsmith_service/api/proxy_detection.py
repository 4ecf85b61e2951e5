"""Detects a request on loopback that a reverse proxy relayed, and that may come from any host."""

import os
import sys
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from fastapi import Request
from fastapi.concurrency import run_in_threadpool

_FORWARDING_HEADERS = frozenset(
    "forwarded via x-real-ip x-client-ip true-client-ip cf-connecting-ip cdn-loop".split()
)
_FORWARDING_HEADER_PREFIXES = ("x-forwarded", "x-original-", "x-envoy-")
# These add no forwarding header unless configured to. Apache, Caddy and Traefik do by default.
_PROXY_PROCESS_NAMES = frozenset(
    {b"nginx", b"openresty", b"angie", b"haproxy", b"envoy", b"stunnel", b"stunnel4", b"socat"}
)
_PROC_DIRECTORY = Path("/proc")


class _SocketInfo(NamedTuple):
    owner_uid: int
    inode: int


async def is_proxied(request: Request) -> bool:
    if any(
        name in _FORWARDING_HEADERS or name.startswith(_FORWARDING_HEADER_PREFIXES)
        for name in request.headers
    ):
        return True
    # Browsers and HTTP libraries do not use HTTP/1.0, but nginx's bare `proxy_pass` does.
    if request.scope["http_version"] == "1.0":
        return True
    if sys.platform != "linux" or request.client is None:
        return False
    server_port = request.scope["server"][1]
    return await run_in_threadpool(_is_proxy_connection, request.client.port, server_port)


def _is_proxy_connection(client_port: int, server_port: int) -> bool:
    """Return whether a known proxy's process owns the client's end of the connection."""
    try:
        process_ids = _find_proxy_process_ids()
    except OSError:  # /proc is not mounted.
        return False
    if not process_ids:
        return False
    sockets = _find_sockets(client_port, server_port)
    if not sockets:
        return True  # The client has disconnected, and may have been the proxy.
    return any(_owns_socket(pid, uid, inode) for pid in process_ids for uid, inode in sockets)


def _find_proxy_process_ids() -> list[str]:
    current_second = int(time.monotonic())
    # Strings, since building a Path for every process would dominate a request's latency.
    process_ids = filter(str.isdigit, os.listdir(_PROC_DIRECTORY))  # noqa: PTH208
    return [pid for pid in process_ids if _is_proxy_process(pid, current_second)]


@lru_cache(maxsize=8192)
def _is_proxy_process(pid: str, _cache_epoch: int) -> bool:
    """Check the process's name. A new `_cache_epoch` invalidates the cached result."""
    try:
        return (_PROC_DIRECTORY / pid / "comm").read_bytes().strip() in _PROXY_PROCESS_NAMES
    except OSError:
        return False


def _find_sockets(local_port: int, remote_port: int) -> list[_SocketInfo]:
    """List the open TCP sockets from `local_port` to `remote_port`."""
    sockets = []
    for table_name in ("tcp", "tcp6"):
        with suppress(OSError):  # IPv6 may be disabled.
            for line in (_PROC_DIRECTORY / "net" / table_name).read_text().splitlines()[1:]:
                _, local_address, remote_address, _, _, _, _, uid, _, inode, *_ = line.split()
                ports = _parse_port(local_address), _parse_port(remote_address)
                if ports == (local_port, remote_port) and int(inode):
                    sockets.append(_SocketInfo(int(uid), int(inode)))
    return sockets


def _parse_port(address: str) -> int:
    """Return the port of `address`, which is HOST:PORT in hexadecimal."""
    return int(address.rpartition(":")[2], 16)


def _owns_socket(pid: str, uid: int, inode: int) -> bool:
    try:
        for descriptor in (_PROC_DIRECTORY / pid / "fd").iterdir():
            with suppress(FileNotFoundError):
                if str(descriptor.readlink()) == f"socket:[{inode}]":
                    return True
    except PermissionError:
        # Another user's descriptors cannot be listed, so compare the owners instead.
        with suppress(OSError):
            return (_PROC_DIRECTORY / pid).stat().st_uid == uid
    except OSError:  # The process has exited.
        pass
    return False
