"""Stand-ins for a GPU: tensors with no values, and copies that end only when they are awaited."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LateStream:
    """A fake `CopyStream` that delays each copy until it, or a later one, is awaited."""

    def __init__(self):
        self.queued, self.waits = [], 0

    def pinned(self, size):
        return torch.zeros(size, dtype=torch.uint8)

    def copy(self, source, into):
        self.queued.append(event := _Event(self, source, into))
        return event


class _Event:
    def __init__(self, stream, source, into):
        self.stream, self.source, self.into = stream, source, into

    def synchronize(self):
        self.stream.waits += 1
        while self in self.stream.queued:
            if not (first := self.stream.queued.pop(0)).source.is_meta:
                first.into.numpy()[:] = first.source.numpy()
            first.source = None


class Peak(TorchDispatchMode):
    """Counts the bytes of the meta tensors made in this context, as a GPU's allocator would.

    A meta tensor has no values, so any operation that would synchronise with a GPU raises.
    """

    def __init__(self):
        super().__init__()
        self.now = self.peak = 0
        self._seen = weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        given = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        self._seen.update(x.untyped_storage() for x in given if x.is_meta)
        result = func(*args, **kwargs or {})
        for tensor in (x for x in tree_leaves(result) if torch.is_tensor(x) and x.is_meta):
            if (storage := tensor.untyped_storage()) not in self._seen:
                self._seen.add(storage)
                self.now += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.now)
        return result

    def _free(self, size):
        self.now -= size


class Launches:
    """Replaces a Triton kernel. It records each specialisation that Triton would compile."""

    def __init__(self, name, kernel, seen):
        self.name, self.seen = name, seen
        self.kinds = kernel.fn.__annotations__.values()
        # An interpreted kernel keeps its options in `kwargs`, and a compiled one in attributes.
        options = getattr(kernel, "kwargs", None) or vars(kernel)
        self.general = options.get("do_not_specialize") or ()
        self.names = list(kernel.fn.__annotations__)

    def __getitem__(self, grid):
        return self.launch

    def launch(self, *arguments, num_warps=4):
        key = [self.name, num_warps]
        for name, kind, value in zip(self.names, self.kinds, arguments, strict=False):
            if torch.is_tensor(value):
                key.append((value.dtype, value.storage_offset() * value.itemsize % 16 == 0))
            elif "constexpr" in str(kind):
                key.append(value)
            elif name not in self.general:
                key.append((value == 1, value % 16 == 0))
        self.seen.add(tuple(key))
