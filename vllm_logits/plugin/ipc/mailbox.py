"""Passes a large buffer from the engine core to a front end on the same host, as a memfd file.

vLLM's socket would copy the buffer twice, and both ends would hold it during the transfer. A memfd
is not limited by /dev/shm, and is freed with the last process that has it, even after a crash.
A worker in the engine core's process computes straight into such a file. Other buffers are copied.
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

from vllm_logits.compute.pages import HUGE_PAGE, madvise

Bytes = NDArray[np.uint8]

# For smaller buffers vLLM's socket is faster, as malloc gives it pages that are already mapped.
MIN_BYTES = 32 << 20
_PIECE = 4 * HUGE_PAGE
_ID_BYTES = 16
_MADV_POPULATE_READ = 22
_MFD_CLOEXEC, _PROT_NONE, _MAP_FIXED = 1, 0, 0x10

# We call libc's mmap, since Python's would keep a file descriptor open for each result.
_libc = ctypes.CDLL(None, use_errno=True)
_region = (ctypes.c_void_p, ctypes.c_size_t)
_libc.mmap.argtypes = (*_region, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = _region


class Mailbox:
    """The front end's side: a Unix socket that receives file descriptors, each with a random id."""

    def __init__(self) -> None:
        # With several engine cores, files may arrive in another order than their packets.
        self._pending: dict[str, io.FileIO] = {}
        self._failed_ids: set[str] = set()
        self._lock = threading.Lock()  # A process may run engines on several threads.

    @functools.cached_property
    def address(self) -> str | None:
        """Opens the socket and returns its address, or None if the system does not allow it."""
        try:
            self._listener = socket.socket(socket.AF_UNIX)
            weakref.finalize(self, self._listener.close)
            self._listener.bind("\0" + (address := _own_prefix() + secrets.token_hex(16)))
            self._listener.listen()
            self._listener.setblocking(False)
        except OSError:
            return None
        return address

    def receive(self, file_id: str) -> Bytes:
        """Returns the bytes of a file that was sent. The mapping is private (copy-on-write)."""
        with self._lock:
            try:
                while file_id not in self._pending:
                    self._accept_file()
            except OSError:
                self._failed_ids.add(file_id)
                raise
            finally:
                self._close_abandoned()
            with self._pending.pop(file_id) as file:
                buffer = np.asarray(_Mapping(file, mmap.MAP_PRIVATE))
        # This maps all pages at once, which avoids page faults. Before Linux 5.14 it does nothing.
        madvise(buffer.ctypes.data, len(buffer), _MADV_POPULATE_READ)
        return buffer

    def _close_abandoned(self) -> None:
        """Closes the files that an engine core emptied because it had failed to fill them."""
        for key in [k for k, file in self._pending.items() if not os.fstat(file.fileno()).st_size]:
            self._pending.pop(key).close()

    def _accept_file(self) -> None:
        with self._listener.accept()[0] as sender:
            if not _same_user(sender):
                return
            label, descriptors, *_ = socket.recv_fds(sender, _ID_BYTES, 1)
        for descriptor in descriptors:
            if label.hex() in self._failed_ids:
                os.close(descriptor)
            else:
                os.set_inheritable(descriptor, False)
                self._pending[label.hex()] = io.FileIO(descriptor)


_mailboxes = weakref.WeakValueDictionary[int, Mailbox]()


def local() -> Mailbox:
    """Returns this process's mailbox, which stays open while one of its engines refers to it."""
    return _mailboxes.setdefault(os.getpid(), Mailbox())


def is_elsewhere(address: str | None) -> bool:
    """Returns whether there is a mailbox at this address, and it belongs to another process."""
    return address is not None and not address.startswith(_own_prefix())


def new_buffer(size: int) -> Bytes:
    """Returns a buffer that `send` need not copy, unless the system allows no further file."""
    try:
        (file := _new_file()).truncate(size)
        return np.asarray(_Mapping(file, mmap.MAP_SHARED))
    except OSError:
        return np.empty(size, np.uint8)


def send(address: str, buffer: Bytes, consume: bool) -> str | None:
    """Returns the id of the file that it sent, or None if the buffer must use vLLM's socket.

    Args:
        consume: Whether to free the buffer's pages as they are copied, so none is held twice.

    Raises:
        OSError: The host ran out of memory during the copy.
    """
    if not is_elsewhere(address):
        return None
    file_id = secrets.token_bytes(_ID_BYTES)
    with contextlib.ExitStack() as stack:
        try:
            peer = stack.enter_context(socket.socket(socket.AF_UNIX))
            peer.setblocking(False)
            peer.connect("\0" + address)
            if not _same_user(peer):
                return None
            if isinstance(buffer.base, _Mapping):
                socket.send_fds(peer, [file_id], [buffer.base.file.fileno()])
                return file_id.hex()
            file = stack.enter_context(_new_file())
            file.truncate(len(buffer))
            # The file is sent before it is filled, since a consumed buffer has no fallback.
            socket.send_fds(peer, [file_id], [file.fileno()])
        except OSError:  # The front end is on another host, or a resource limit was reached.
            return None
        try:
            _fill(file, buffer, consume and buffer.flags.owndata)
        except BaseException:
            file.truncate(0)  # This frees its memory, and tells the front end to close it.
            raise
    return file_id.hex()


def _new_file() -> io.FileIO:
    """Creates a memfd through libc, since conda's builds of Python have no `os.memfd_create`."""
    if (descriptor := _libc.memfd_create(b"vllm-logits", _MFD_CLOEXEC)) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return io.FileIO(descriptor, "w")


def _fill(file: io.FileIO, buffer: Bytes, consume: bool) -> None:
    written, freed = 0, -buffer.ctypes.data % HUGE_PAGE
    while written < len(buffer):
        written += file.write(buffer[written : written + _PIECE].data)
        if consume and (size := (written - freed) // HUGE_PAGE * HUGE_PAGE) > 0:
            madvise(buffer.ctypes.data + freed, size, mmap.MADV_DONTNEED)
            freed += size


class _Mapping:
    """Maps a whole file, and unmaps it when the last array that uses it is freed."""

    def __init__(self, file: io.FileIO, sharing: int) -> None:
        self.file, size = file, os.fstat(file.fileno()).st_size
        # Huge pages need an aligned address, so the file goes inside a slightly larger region.
        region = _map(None, size + HUGE_PAGE, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
        # It stays mapped at exit, when the user's own exit handlers may still read results.
        weakref.finalize(self, _libc.munmap, region, size + HUGE_PAGE).atexit = False
        weakref.finalize(self, file.close)
        at, access = region + -region % HUGE_PAGE, mmap.PROT_READ | mmap.PROT_WRITE
        _map(at, size, access, sharing | _MAP_FIXED, file.fileno())
        self.__array_interface__ = {"data": (at, False), "shape": (size,), "typestr": "|u1"}


def _map(address: int | None, size: int, access: int, flags: int, descriptor: int) -> int:
    if (at := _libc.mmap(address, size, access, flags, descriptor, 0)) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return at


def _own_prefix() -> str:
    return f"vllm-logits-{os.getpid()}-"


def _same_user(peer: socket.socket) -> bool:
    _, user, _ = struct.unpack("iII", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.geteuid())
