"""Our files: safetensors, with a format's name and version in the metadata."""

import contextlib
import os
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

FilePath = str | os.PathLike[str]
Tensors = dict[str, torch.Tensor]
SAFETENSORS_DTYPES = {
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "I32": torch.int32,
    "I64": torch.int64,
}


@dataclass(frozen=True)
class Format:
    name: str
    version: int
    writer: str

    def save(self, path: FilePath, tensors: Tensors, metadata: dict[str, str]) -> None:
        """The file appears whole or not at all. `metadata` may name an older `format_version`."""
        import safetensors.torch  # here and below, so that the kernels need torch alone

        metadata = {"format": self.name, "format_version": str(self.version)} | metadata
        tensors = {name: compact(tensor.detach()).cpu() for name, tensor in tensors.items()}
        with replacing(path) as partial:
            mode = partial.stat().st_mode  # safetensors would ignore the umask
            try:
                safetensors.torch.save_file(tensors, partial, metadata)
            except safetensors.SafetensorError as error:
                raise OSError(str(error)) from error
            partial.chmod(mode)

    @contextlib.contextmanager
    def loading(self, path: FilePath) -> Iterator[tuple[Tensors, dict[str, str]]]:
        """Whatever the caller finds wrong with the contents is reported with the file's name."""
        import safetensors

        try:
            with safetensors.safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                if metadata.get("format") != self.name:
                    raise ValueError(f"it was not written by {self.writer}")
                if (version := int(metadata["format_version"])) > self.version:
                    raise ValueError(f"its format version is {version}; upgrade vllm-logits")
                # Copies, since a mapped array would change with the file.
                yield {name: file.get_tensor(name).clone() for name in file.offset_keys()}, metadata
        except (safetensors.SafetensorError, KeyError, TypeError) as error:
            raise ValueError(f"Cannot load {path}: it is damaged ({error}).") from error
        except ValueError as error:
            raise ValueError(f"Cannot load {path}: {error}") from error


@contextlib.contextmanager
def replacing(path: FilePath, named: Callable[[], Path] | None = None) -> Iterator[Path]:
    """Yields a new file to fill. It replaces `path` only once it is whole, and on disk.

    `named` gives its final path instead, if that depends on the contents.
    """
    partial = Path(path).parent / f".{uuid.uuid4().hex}.partial"
    try:
        partial.touch()
        yield partial
        _sync(partial)
        partial.replace(named() if named else path)
        with contextlib.suppress(OSError):  # not every file system can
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
    """The array without the rest of the storage that it may be a slice of."""
    if array.is_contiguous() and array.untyped_storage().nbytes() == array.nbytes:
        return array
    return array.clone(memory_format=torch.contiguous_format)
