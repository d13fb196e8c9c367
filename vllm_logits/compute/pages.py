"""Faults in the pages of a large new buffer on all of torch's threads, in the cheaper page size.

Huge pages are usually several times cheaper than small ones. But a virtual machine may hand each
free huge page back to its host after a few seconds, and then they cost more than small pages do.
The kernel may also have to compact memory first. Only a trial can tell.
"""

import ctypes
import errno
import functools
import mmap
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray

HUGE_PAGE = 2 << 20
_PIECE = 2 * HUGE_PAGE
_MADV_POPULATE_WRITE, _MADV_COLLAPSE = 23, 25


def populate(buffer: NDArray[np.uint8]) -> None:
    """Times a piece in small pages, and then uses huge pages until a piece of those is slower.

    The buffer's contents stay as they are. Before Linux 5.14, pages still fault in on first use.
    """
    begin = buffer.ctypes.data + -buffer.ctypes.data % HUGE_PAGE
    end = buffer.ctypes.data + len(buffer)
    first, *others = range(begin, end - _PIECE + 1, _PIECE)
    madvise(first, _PIECE, mmap.MADV_NOHUGEPAGE)
    seconds_if_small, may_be_huge = _seconds_to_populate(first, False), True

    def populate_piece(address: int) -> None:
        nonlocal may_be_huge
        if _seconds_to_populate(address, may_be_huge) > seconds_if_small and may_be_huge:
            may_be_huge = False
            madvise(begin, end - begin, mmap.MADV_NOHUGEPAGE)

    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        list(threads.map(populate_piece, others))


def madvise(address: int, size: int, advice: int) -> int:
    """Calls libc's function, which unlike Python's takes any address and releases the GIL."""
    return _libc().madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), advice)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _seconds_to_populate(address: int, as_huge: bool) -> float:
    began = time.thread_time()
    if as_huge:
        # A file in memory gets huge pages only if it asks for them, around pages that it has.
        for page in range(address, address + _PIECE, HUGE_PAGE):
            madvise(page, mmap.PAGESIZE, _MADV_POPULATE_WRITE)
        madvise(address, _PIECE, _MADV_COLLAPSE)
    has_failed = madvise(address, _PIECE, _MADV_POPULATE_WRITE)
    if has_failed and ctypes.get_errno() in (errno.ENOMEM, errno.EFAULT):
        raise MemoryError("the host has no memory for the results")
    return time.thread_time() - began
