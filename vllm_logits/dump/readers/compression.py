"""Decompresses a file as it is read. A damaged file raises an error, and never just ends early."""

import bz2
import io
import lzma
from collections.abc import Callable
from pathlib import Path
from typing import Any

CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".xz": "xz", ".bz2": "bz2"}
UNSUPPORTED = (".lz4", ".zip", ".7z", ".br", ".snappy", ".tar", ".tgz", ".rar", ".lz", ".lzma")
_DECOMPRESSORS: dict[str | None, Any] = {"xz": lzma.LZMADecompressor, "bz2": bz2.BZ2Decompressor}


def decompressed(raw: io.BufferedReader, file: Path) -> Any:
    from fsspec.compression import compr

    codec = CODECS.get(file.suffix.lower())
    # Browsers gzip and gunzip files without renaming them, so for gzip the content decides.
    if (is_gzip := raw.peek(2)[:2] == b"\x1f\x8b") or codec == "gzip":
        codec = "gzip" if is_gzip else None
    if codec in _DECOMPRESSORS:
        return io.BufferedReader(_MultiStreamReader(raw, _DECOMPRESSORS[codec]))
    return compr[codec](raw, mode="rb")


class _MultiStreamReader(io.RawIOBase):
    """Reads a file that holds one or more xz or bzip2 streams.

    `lzma.open` and `bz2.open` mistake padding, or a later stream that is damaged, for the end.
    """

    def __init__(self, raw: io.BufferedReader, new_decompressor: Callable[[], Any]) -> None:
        self._raw, self._new, self._stream = raw, new_decompressor, new_decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            data = b""
            if self._stream.eof:
                data = self._stream.unused_data.lstrip(b"\0")
                while not data and (more := self._raw.read(io.DEFAULT_BUFFER_SIZE)):
                    data = more.lstrip(b"\0")
                if not data:
                    return 0
                self._stream = self._new()
            elif self._stream.needs_input and not (data := self._raw.read(io.DEFAULT_BUFFER_SIZE)):
                raise EOFError("the file ends inside a compressed stream")
            if content := self._stream.decompress(data, len(buffer)):
                buffer[: len(content)] = content
                return len(content)
