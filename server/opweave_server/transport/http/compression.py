"""gzip and deflate bodies."""

import asyncio
import re
import zlib
from functools import lru_cache

from opweave_server.api.calls import Client, Reply
from opweave_server.api.service import ClientRequest
from opweave_server.protocol.errors import BadRequest, TooLarge, Unsupported, shown
from opweave_server.protocol.memory import MemoryAccount

# Compressing more than this would hold up the event loop.
MOST_COMPRESSED_INLINE = 1 << 16
MOST_GZIP_MEMBERS = 1 << 16
_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_FASTEST = 1
_MOST_RATIO = 1032
"""What deflate can reach at best."""
# At the end of each member zlib copies the rest of its input, so it gets the body a piece at a time.
_PIECE_BYTES = 1 << 16


async def inflated(body: bytes, encoding: str, limit: int, memory: MemoryAccount) -> bytes:
    """`inflate` in a thread, within the memory that is free."""
    # The parts and their sum exist together, and other requests need room meanwhile.
    room = max(0, min(limit, _MOST_RATIO * len(body), (memory.limit - memory.held) // 3))
    memory.held += 2 * room
    work = asyncio.get_running_loop().run_in_executor(None, inflate, body, encoding, room)

    def give_back(_: object) -> None:
        memory.held -= 2 * room
        # asyncio would log an exception that nobody has looked at.
        work.exception()

    # The thread goes on if the client leaves, so the memory stays claimed until it ends.
    work.add_done_callback(give_back)
    try:
        return await asyncio.shield(work)
    except TooLarge:
        raise TooLarge(limit) if room == limit else memory.refusal(3 * room, "the decompressed body") from None


def inflate(body: bytes, encoding: str, limit: int) -> bytes:
    """A gzip body may have several members, as bgzip and `cat a.gz b.gz` write it."""
    encoding = encoding.strip().lower().replace("x-gzip", "gzip")
    if encoding in ("", "identity"):
        return body
    if encoding not in _WINDOW_BITS:
        raise Unsupported(f"Content-Encoding {shown(encoding)} is not supported; use gzip or deflate")
    inflater, members, parts, room = zlib.decompressobj(_WINDOW_BITS[encoding]), 1, [], limit
    for start in range(0, len(body), _PIECE_BYTES):
        piece = body[start : start + _PIECE_BYTES]
        while piece:
            if inflater.eof:
                if encoding != "gzip":
                    raise BadRequest(f"the body is not one whole {encoding} stream")
                if (members := members + 1) > MOST_GZIP_MEMBERS:
                    raise BadRequest(f"the body has more than {MOST_GZIP_MEMBERS} gzip members")
                inflater = zlib.decompressobj(_WINDOW_BITS[encoding])
            try:
                parts.append(inflater.decompress(piece, room + 1))
            except zlib.error as error:
                raise BadRequest(f"the body is not valid {encoding}: {error}") from None
            if (room := room - len(parts[-1])) < 0:
                raise TooLarge(limit)
            piece = inflater.unused_data
    if not inflater.eof:
        raise BadRequest(f"the body is not one whole {encoding} stream")
    return b"".join(parts)


def compressed(reply: Reply, encoding: str) -> Reply:
    headers = reply.headers + b"content-encoding: %s\r\n" % encoding.encode()
    return Reply(reply.status, headers, zlib.compress(reply.body, _FASTEST, _WINDOW_BITS[encoding]))


class CompressingClient:
    """Compresses a reply of the short path on its way to the connection."""

    def __init__(self, client: Client, encoding: str) -> None:
        self._client, self._encoding = client, encoding

    def answer(self, request: ClientRequest, reply: Reply) -> None:
        if reply.status != 200:
            self._client.answer(request, reply)
        elif len(reply.body) <= MOST_COMPRESSED_INLINE:
            self._client.answer(request, compressed(reply, self._encoding))
        else:
            compressing = asyncio.get_running_loop().run_in_executor(None, compressed, reply, self._encoding)
            compressing.add_done_callback(lambda done: self._client.answer(request, done.result()))


@lru_cache(64)
def preferred_encoding(accepted: str) -> str | None:
    """The best of an Accept-Encoding header that we have, or None for no compression."""
    offers = re.findall(r"([a-z]+)\s*(?:;\s*q=([01](?:\.\d*)?))?", accepted.lower())
    weights = {name: float(weight or 1) for name, weight in offers if name in (*_WINDOW_BITS, "identity")}
    best = max(weights, key=weights.__getitem__, default="identity")
    return best if best != "identity" and weights[best] else None
