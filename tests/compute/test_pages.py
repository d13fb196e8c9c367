"""Large buffers are faulted in beforehand, in whichever page size a trial finds cheaper."""

import itertools
import mmap
import re
from pathlib import Path

import numpy as np
import pytest

from vllm_logits.compute import pages

SIZE = 64 << 20


def new_buffer():
    memory = mmap.mmap(-1, SIZE, flags=mmap.MAP_PRIVATE)
    return np.frombuffer(memory, np.uint8)


def regions(buffer):
    """Yields the size, resident bytes and flags of each mapping that the buffer overlaps."""
    pattern = r"^(\w+)-(\w+) .*?^Rss: +(\d+) kB.*?^VmFlags: (.*?)$"
    for *bounds, rss, flags in re.findall(
        pattern, Path("/proc/self/smaps").read_text(), re.S | re.M
    ):
        begin, end = (int(each, 16) for each in bounds)
        if begin < buffer.ctypes.data + SIZE and end > buffer.ctypes.data:
            yield end - begin, int(rss) << 10, flags.split()


def test_the_pages_become_resident_and_keep_their_bytes():
    (buffer := new_buffer())[5 << 20] = 7
    before = sum(resident for _, resident, _ in regions(buffer))
    pages.populate(buffer)
    assert sum(resident for _, resident, _ in regions(buffer)) - before > 0.8 * SIZE
    assert (buffer.sum(), buffer[5 << 20]) == (7, 7)


@pytest.mark.parametrize(("later_seconds", "is_small"), [(0.2, False), (3, True)])
def test_huge_pages_are_given_up_once_they_are_slower(monkeypatch, later_seconds, is_small):
    seconds = itertools.chain([1, 0.2], itertools.repeat(later_seconds))
    monkeypatch.setattr(pages, "_seconds_to_populate", lambda *_: next(seconds))
    pages.populate(buffer := new_buffer())
    small = sum(size for size, _, flags in regions(buffer) if "nh" in flags)
    assert (small > SIZE / 2) == is_small
