"""Opening a listening socket, for the proxy and for `tokensieve engine`."""

import os
import socket

BACKLOG = 4096


def listen(host: str, port: int) -> socket.socket:
    """Raises `OSError` with a message for the operator. The host `::` takes IPv4 connections too."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        address = socket.getaddrinfo(host, port, family, socket.SOCK_STREAM)[0][4]
        return socket.create_server(address, family=family, backlog=BACKLOG, dualstack_ipv6=host == "::")
    except OSError as error:
        cause = error.strerror if isinstance(error, socket.gaierror) else os.strerror(error.errno or 0)
        raise OSError(f"Cannot listen on {host}:{port}: {cause}. Choose another --host or --port.") from error
