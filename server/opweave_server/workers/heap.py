"""Tells glibc's allocator whether freed memory should go back to the system, or wait for the next request."""

import ctypes

# From <malloc.h>.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MAPPED_WHILE_LOADING, _MAPPED_WHILE_SERVING = 64 << 10, 16 << 20
_libc = ctypes.CDLL(None)


def suit_heap_to_loading() -> None:
    """Weights and a reader's garbage get mappings of their own, which go back to the system as they are freed."""
    _libc.mallopt(_M_MMAP_THRESHOLD, _MAPPED_WHILE_LOADING)
    _libc.mallopt(_M_TRIM_THRESHOLD, _MAPPED_WHILE_LOADING)


def suit_heap_to_serving() -> None:
    """The arrays of a request stay in the heap, where the next request's cause no page faults."""
    _libc.mallopt(_M_MMAP_THRESHOLD, _MAPPED_WHILE_SERVING)
    _libc.mallopt(_M_TRIM_THRESHOLD, 2 * _MAPPED_WHILE_SERVING)
