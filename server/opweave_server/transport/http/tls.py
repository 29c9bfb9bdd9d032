"""Two things that uvloop's TLS transport hides, and its socket does not."""

import asyncio
import fcntl
import socket
import sys
import termios
from contextlib import suppress


def unsent_bytes(transport: asyncio.Transport) -> int:
    """A number that is 0 once all is sent, and that changes while the client reads."""
    unsent = transport.get_write_buffer_size()
    if sys.platform == "linux" and transport.get_extra_info("sslcontext") and not transport.is_closing():
        # It does not count what is encrypted already. The socket's own queue stands for that.
        queued = fcntl.ioctl(transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4))
        return unsent + int.from_bytes(queued, sys.byteorder)
    return unsent


def close_without_goodbye(transport: asyncio.Transport) -> None:
    """TLS waits for the client's goodbye or the end of its bytes, and an idle client sends neither."""
    unsent = transport.get_write_buffer_size()
    transport.close()
    if transport.get_extra_info("sslcontext") and not unsent:
        with suppress(OSError), transport.get_extra_info("socket").dup() as wire:
            wire.shutdown(socket.SHUT_RD)
