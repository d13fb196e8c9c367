"""Atomic writes, and safetensors files that have a format's name and version as metadata."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

FilePath = str | os.PathLike[str]
Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Format:
    name: str
    version: int
    writer: str

    def save(self, path: FilePath, tensors: Tensors, metadata: dict[str, str]) -> None:
        """Writes the file atomically. `metadata` may name an older `format_version`."""
        import safetensors.torch  # The import is lazy, so that the kernels need only torch.

        metadata = {"format": self.name, "format_version": str(self.version)} | metadata
        tensors = {name: compact(tensor.detach()).cpu() for name, tensor in tensors.items()}
        with replacing(path) as partial:
            mode = partial.stat().st_mode  # safetensors ignores the umask, so we restore the mode.
            try:
                safetensors.torch.save_file(tensors, partial, metadata)
            except safetensors.SafetensorError as error:
                raise OSError(str(error)) from error
            partial.chmod(mode)

    @contextlib.contextmanager
    def loading(self, path: FilePath) -> Iterator[tuple[Tensors, dict[str, str]]]:
        """Yields tensors and metadata. An error in the caller's block gets the file's name."""
        import safetensors

        try:
            with safetensors.safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                if metadata.get("format") != self.name:
                    raise ValueError(f"it was not written by {self.writer}")
                if (version := int(metadata["format_version"])) > self.version:
                    raise ValueError(f"its format version is {version}; upgrade vllm-logits")
                # The tensors are copied, since a memory-mapped one would change with the file.
                yield {name: file.get_tensor(name).clone() for name in file.offset_keys()}, metadata
        except (safetensors.SafetensorError, KeyError, TypeError) as error:
            raise ValueError(f"Cannot load {path}: it is damaged ({error}).") from error
        except ValueError as error:
            raise ValueError(f"Cannot load {path}: {error}") from error


@contextlib.contextmanager
def replacing(path: FilePath) -> Iterator[Path]:
    """Yields a temporary file to fill, which replaces `path` once it is complete and on disk."""
    partial = Path(path).parent / f".{uuid.uuid4().hex}.partial"
    try:
        partial.touch()
        yield partial
        _sync(partial)
        partial.replace(path)
        with contextlib.suppress(OSError):  # Not every file system can sync a directory.
            _sync(partial.parent)
    except OSError as error:
        raise OSError(f"Cannot write {path}: {error.strerror or error}") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def compact(array: torch.Tensor) -> torch.Tensor:
    """Returns a contiguous array that has its storage to itself. It copies only if necessary."""
    if array.is_contiguous() and array.untyped_storage().nbytes() == array.nbytes:
        return array
    return array.clone(memory_format=torch.contiguous_format)
