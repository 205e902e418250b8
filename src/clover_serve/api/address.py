"""Opens the listening socket."""

import errno
import ipaddress
import socket
from contextlib import suppress

from clover_serve.util.errors import CloverError

_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def listen(host: str, port: int, *, allow_remote: bool) -> socket.socket:
    """A socket that already accepts connections. Beyond loopback it needs `allow_remote`."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise CloverError(f"--host {host!r} is not an address ({error}); try 127.0.0.1.") from error
    # `localhost` names both families, and every client tries IPv4.
    family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    if not (allow_remote or ipaddress.ip_address(address[0]).is_loopback):
        raise CloverError(
            f"--host {host} lets other machines in; add --api-key KEY, or --allow-unauthenticated."
        )
    # asyncio sends small writes at once (TCP_NODELAY) only on sockets that name their protocol.
    listener = socket.socket(family, kind, protocol)
    try:
        if _is_answered(family, address[0], int(address[1])):
            raise OSError(errno.EADDRINUSE, "in use")
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen()
    except OSError as error:
        listener.close()
        if error.errno == errno.EADDRINUSE:
            raise CloverError(
                f"Port {port} is in use; stop what holds it, or pick another --port."
            ) from error
        raise CloverError(
            f"Cannot listen on {host}:{port} ({error.strerror}); pick another --host or --port."
        ) from error
    return listener


def _is_answered(family: socket.AddressFamily, host: str | int, port: int) -> bool:
    """With SO_REUSEADDR, macOS lets 127.0.0.1 and 0.0.0.0 hold one port at once, and one server hides the other."""
    host = _LOOPBACK.get(str(host), host)
    with suppress(OSError), socket.socket(family) as probe:
        probe.settimeout(1)
        probe.bind((host, 0))  # which fails, before anything is sent, if the address is another machine's
        return port not in (0, probe.getsockname()[1]) and probe.connect_ex((host, port)) == 0
    return False


def base_url(listener: socket.socket) -> str:
    """What an OpenAI client on this machine takes as its base URL."""
    host, port = listener.getsockname()[:2]
    host = _LOOPBACK.get(host, host)
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"


def own_names(host: str, listener: socket.socket) -> list[str]:
    """What clients may call a server that was told to listen on `host`."""
    if ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        return [host]
    machine = socket.gethostname()
    short = machine.partition(".")[0]
    return [host, machine, short, f"{short}.local"]
