"""Reads a LevelDB table, which is the form of a checkpoint's index. Damage is a ValueError."""

from collections.abc import Iterator

import cramjam
import google_crc32c
from google.protobuf.message import DecodeError

from opweave.descriptors import read_varint

_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER_BYTES = 48
_TRAILER_BYTES = 5
_PLAIN, _SNAPPY = 0, 1
# Snappy's longest copy takes 3 bytes and gives 64.
_SNAPPY_MOST_GROWTH = 22
_MOST_KEY_BYTES = 1 << 12


def masked_checksum(*parts: bytes) -> int:
    """CRC-32C, turned and shifted as LevelDB and TensorFlow store it."""
    crc = 0
    for part in parts:
        crc = google_crc32c.extend(crc, part)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def read_varints(content: bytes, at: int, count: int) -> tuple[list[int], int]:
    """The numbers, and the position after them."""
    numbers = []
    for _ in range(count):
        try:
            number, at = read_varint(content, at)
        except DecodeError as error:
            raise ValueError(str(error)) from None
        numbers.append(number)
    return numbers, at


def read_table(content: bytes) -> dict[bytes, bytes]:
    if len(content) < _FOOTER_BYTES or not content.endswith(_MAGIC):
        raise ValueError("it does not end as a checkpoint's index does")
    (_, _, offset, size), _ = read_varints(content, len(content) - _FOOTER_BYTES, 4)
    table: dict[bytes, bytes] = {}
    end = 0
    for _, handle in _entries(_block(content, offset, size)):
        (offset, size), _ = read_varints(handle, 0, 2)
        if offset < end:
            raise ValueError("its blocks overlap")
        table.update(_entries(_block(content, offset, size)))
        end = offset + size
    return table


def _block(content: bytes, offset: int, size: int) -> bytes:
    block, trailer = content[offset : offset + size], content[offset + size : offset + size + _TRAILER_BYTES]
    if len(trailer) < _TRAILER_BYTES:
        raise ValueError("a block lies past its end")
    if masked_checksum(block, trailer[:1]) != int.from_bytes(trailer[1:], "little"):
        raise ValueError(f"the block at byte {offset} has a wrong checksum")
    if trailer[0] == _PLAIN:
        return block
    if trailer[0] != _SNAPPY:
        raise ValueError(f"a block has the unknown compression {trailer[0]}")
    if read_varints(block, 0, 1)[0][0] > _SNAPPY_MOST_GROWTH * size:
        raise ValueError("a block claims more bytes than it can hold")
    try:
        return bytes(cramjam.snappy.decompress_raw(block))
    except cramjam.DecompressionError as error:
        raise ValueError(str(error)) from error


def _entries(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each key is stored as the start of the key before it, and further bytes."""
    restarts = int.from_bytes(block[-4:], "little")
    at, end, key = 0, len(block) - 4 * (restarts + 1), b""
    while at < end:
        (shared, added, size), at = read_varints(block, at, 3)
        if shared > len(key) or at + added + size > end:
            raise ValueError("an entry lies outside its block")
        if shared + added > _MOST_KEY_BYTES:
            raise ValueError(f"a name passes the limit of {_MOST_KEY_BYTES} bytes")
        key = key[:shared] + block[at : at + added]
        yield key, block[at + added : at + added + size]
        at += added + size
