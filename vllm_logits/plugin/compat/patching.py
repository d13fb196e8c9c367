"""Wraps a method now if its module is loaded, and otherwise when something imports it."""

import functools
import importlib.abc
import importlib.machinery
import inspect
import pkgutil
import sys
from collections import defaultdict
from collections.abc import Callable
from types import ModuleType
from typing import Any

from vllm_logits.plugin.compat.seams import Seam, method_of

Original = Callable[..., Any]  # The type of a wrapper's first argument: the method that it wraps.


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Makes `owner.name(...)` call `wrapper(original, ...)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    @functools.wraps(original)
    async def wrapped_coroutine(*args: Any, **kwargs: Any) -> Any:
        return await wrapper(original, *args, **kwargs)

    # A coroutine must stay one, since callers such as Ray inspect the method to find out.
    setattr(owner, name, wrapped_coroutine if inspect.iscoroutinefunction(original) else wrapped)


def wrap_seam(seam: Seam, module: ModuleType) -> None:
    owner = getattr(module, seam.cls) if seam.cls else module
    for signature, name in seam.wraps.items():
        wrap(owner, method_of(signature), pkgutil.resolve_name(f"vllm_logits.plugin.{name}"))
    for method, name in seam.adds.items():
        setattr(owner, method, pkgutil.resolve_name(f"vllm_logits.plugin.{name}"))


def when_imported(module: str, action: Callable[[ModuleType], None]) -> None:
    if module in sys.modules:
        action(sys.modules[module])
        return
    if _HOOK not in sys.meta_path:
        sys.meta_path.insert(0, _HOOK)
    _HOOK.actions[module].append(action)


class _ImportHook(importlib.abc.MetaPathFinder):
    """An import hook that runs the registered actions right after their module has been loaded."""

    def __init__(self) -> None:
        self.actions: dict[str, list[Callable[[ModuleType], None]]] = defaultdict(list)

    def find_spec(
        self, name: str, path: Any, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self.actions:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None:
            wrap(spec.loader, "exec_module", self._run_then_act)
        return spec

    def _run_then_act(self, run: Callable[[ModuleType], None], module: ModuleType) -> None:
        run(module)
        for action in self.actions.pop(module.__name__, ()):
            action(module)


_HOOK = _ImportHook()
