"""Tells when another rank's process is gone, by a TCP connection to it on which nothing is ever sent.

The kernel answers for the process, and resets the connection when that dies. A heartbeat thread couldn't tell
death from a function that holds the GIL for minutes.
"""

import functools
import ipaddress
import socket
from contextlib import suppress

from rankfilter.identity.owner import host_name
from rankfilter.process import lifetime

Address = tuple[str, str, int]  # Host name, IP address and port.

_CONNECT_SECONDS = 2.0
# Notices a node that has lost power, after about a minute.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}
_listeners: list[socket.socket] = []


@functools.cache
def own_address(store_host: str) -> Address | None:
    """Listen, without ever accepting, on the interface that leads to the Store."""
    with suppress(OSError):
        family, _, _, _, target = socket.getaddrinfo(store_host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)  # Sends nothing; it only picks the route.
            listener = socket.create_server((probe.getsockname()[0], 0), family=family, backlog=1024)
        _listeners.append(listener)
        address, port = listener.getsockname()[:2]
        return host_name(), address, port
    return None


class Lifeline:
    """A connection to another rank. If there is no way to it, that rank never counts as gone."""

    def __init__(self, address: Address | None) -> None:
        self._refused = False
        self._socket: socket.socket | None = None
        if address is None:
            return
        host, ip_address, port = address
        is_on_this_host = host == host_name()
        if ipaddress.ip_address(ip_address).is_loopback and not is_on_this_host:
            return
        try:
            self._socket = socket.create_connection((ip_address, port), _CONNECT_SECONDS)
        except OSError as error:
            # From another machine, a refusal could as well be a firewall's.
            self._refused = isinstance(error, ConnectionError) and is_on_this_host
            return
        self._socket.setblocking(False)
        with suppress(OSError):
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _KEEPALIVE.items():
                if hasattr(socket, name):
                    self._socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def is_cut(self) -> bool:
        """Whether the rank is known to be gone."""
        try:
            return self._refused if self._socket is None else self._socket.recv(1) == b""
        except OSError as error:
            return not isinstance(error, BlockingIOError)

    def __del__(self) -> None:
        if self._socket is not None:
            self._socket.close()


def _after_fork() -> None:
    """A DataLoader worker that outlives the rank must not answer for it."""
    own_address.cache_clear()
    while _listeners:
        _listeners.pop().close()


lifetime.after_fork_in_child.append(_after_fork)
