"""Hands a large buffer from the engine's core to a front on the same host, as a file in memory.

vLLM's socket would copy it twice, and both ends would hold it until it was through. The file has no
name, so it is not bounded by /dev/shm, and it goes with its last holder however that one ends.
"""

import contextlib
import ctypes
import functools
import io
import mmap
import os
import secrets
import socket
import struct
import threading
import weakref

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

# Below this malloc gives the socket memory that it has used before, which beats fresh pages.
MIN_BYTES = 32 << 20
_HUGE_PAGE = 2 << 20
_PIECE = 4 * _HUGE_PAGE
_TICKET_BYTES = 16
_MADV_POPULATE_READ = 22
_MFD_CLOEXEC = 1

# Python's own mmap would keep a descriptor open for each result.
_libc = ctypes.CDLL(None, use_errno=True)
_region = (ctypes.c_void_p, ctypes.c_size_t)
_libc.mmap.argtypes = (*_region, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.madvise.argtypes = (*_region, ctypes.c_int)
_libc.munmap.argtypes = _region


class Mailbox:
    """A front's end. Files that were never collected go when it does."""

    def __init__(self) -> None:
        self._early: dict[str, io.FileIO] = {}  # several cores' files and tickets may cross
        self._given_up: set[str] = set()
        self._lock = threading.Lock()  # a process may run engines on several threads

    @functools.cached_property
    def address(self) -> str | None:
        """Opens the mailbox. None where the system allows no such socket."""
        try:
            self._listener = socket.socket(socket.AF_UNIX)
            weakref.finalize(self, self._listener.close)
            self._listener.bind("\0" + (address := _own_prefix() + secrets.token_hex(16)))
            self._listener.listen()
            self._listener.setblocking(False)
        except OSError:
            return None
        return address

    def collect(self, ticket: str) -> Bytes:
        """The posted bytes. They behave as the process's own memory: writes stay private."""
        with self._lock:
            try:
                while ticket not in self._early:
                    self._receive()
            except OSError:
                self._given_up.add(ticket)
                raise
            finally:
                self._close_abandoned()
            with self._early.pop(ticket) as file:
                return _mapped(file.fileno())

    def _close_abandoned(self) -> None:
        """A core that fails to fill a file empties it, and sends no ticket for it."""
        for ticket in [t for t, file in self._early.items() if not os.fstat(file.fileno()).st_size]:
            self._early.pop(ticket).close()

    def _receive(self) -> None:
        with self._listener.accept()[0] as sender:
            if not _same_user(sender):
                return
            label, descriptors, *_ = socket.recv_fds(sender, _TICKET_BYTES, 1)
        for descriptor in descriptors:
            if label.hex() in self._given_up:
                os.close(descriptor)
            else:
                os.set_inheritable(descriptor, False)
                self._early[label.hex()] = io.FileIO(descriptor)


_mailboxes = weakref.WeakValueDictionary[int, Mailbox]()


def own() -> Mailbox:
    """This process's mailbox. It lasts while an engine of the process holds it."""
    return _mailboxes.setdefault(os.getpid(), Mailbox())


def post(address: str, buffer: Bytes, consume: bool) -> str | None:
    """Returns a ticket, or None, with the buffer untouched, if it has to go another way.

    Args:
        consume: Free the buffer's pages as they are copied, so that no byte is held twice.

    Raises:
        OSError: The host ran out of memory on the way.
    """
    if address.startswith(_own_prefix()):
        return None
    ticket = secrets.token_bytes(_TICKET_BYTES)
    with contextlib.ExitStack() as stack:
        try:
            front = stack.enter_context(socket.socket(socket.AF_UNIX))
            front.setblocking(False)
            front.connect("\0" + address)
            if not _same_user(front):
                return None
            file = stack.enter_context(_new_file())
            file.truncate(len(buffer))
            # Sent while still empty, since a consumed buffer could no longer go another way.
            socket.send_fds(front, [ticket], [file.fileno()])
        except OSError:  # the front is on another host, or a limit was met
            return None
        try:
            _fill(file, buffer, consume and buffer.flags.owndata)
        except BaseException:
            file.truncate(0)  # which frees its memory, and tells the front to close it
            raise
    return ticket.hex()


def _new_file() -> io.FileIO:
    """conda's builds of Python have no `os.memfd_create`."""
    if (descriptor := _libc.memfd_create(b"vllm-logits", _MFD_CLOEXEC)) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return io.FileIO(descriptor, "w")


def _fill(file: io.FileIO, buffer: Bytes, consume: bool) -> None:
    written, freed = 0, -buffer.ctypes.data % _HUGE_PAGE
    while written < len(buffer):
        written += file.write(buffer[written : written + _PIECE].data)
        if consume and (size := (written - freed) // _HUGE_PAGE * _HUGE_PAGE) > 0:
            _libc.madvise(buffer.ctypes.data + freed, size, mmap.MADV_DONTNEED)
            freed += size


def _mapped(file: int) -> Bytes:
    size = os.fstat(file).st_size
    at = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE, file, 0)
    if at == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    # One call instead of a fault for every few pages. Linux before 5.14 declines, harmlessly.
    _libc.madvise(at, size, _MADV_POPULATE_READ)
    return np.asarray(_Mapping(at, size))


class _Mapping:
    """Lives as long as the arrays that look at it."""

    def __init__(self, at: int, size: int) -> None:
        self.__array_interface__ = {"data": (at, False), "shape": (size,), "typestr": "|u1"}
        # Not at exit, when the user's own handlers may still read their results.
        weakref.finalize(self, _libc.munmap, at, size).atexit = False


def _own_prefix() -> str:
    return f"vllm-logits-{os.getpid()}-"


def _same_user(peer: socket.socket) -> bool:
    _, user, _ = struct.unpack("iII", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.geteuid())
