"""Our files: safetensors, with a format's name and version in the metadata."""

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
        """The file appears whole or not at all."""
        import safetensors.torch  # here and below, so that the kernels need torch alone

        metadata = {"format": self.name, "format_version": str(self.version)} | metadata
        tensors = {name: compact(tensor.detach()).cpu() for name, tensor in tensors.items()}
        partial = Path(path).parent / f".{uuid.uuid4().hex}.partial"
        try:
            partial.touch()
            mode = partial.stat().st_mode  # safetensors would ignore the umask
            safetensors.torch.save_file(tensors, partial, metadata)
            partial.chmod(mode)
            partial.replace(path)
        except (OSError, safetensors.SafetensorError) as error:
            raise OSError(f"Cannot write {path}: {error}") from error
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()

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


def compact(array: torch.Tensor) -> torch.Tensor:
    """The array without the rest of the storage that it may be a slice of."""
    if array.is_contiguous() and array.untyped_storage().nbytes() == array.nbytes:
        return array
    return array.clone(memory_format=torch.contiguous_format)
