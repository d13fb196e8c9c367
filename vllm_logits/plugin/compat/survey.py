"""Looks for the seams by parsing the source of the installed vLLM, without importing it.

Importing a worker's modules in the front end could start CUDA there.
"""

import ast
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from vllm_logits.plugin.compat.seams import Seam, method_of

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def missing(seams: Iterable[Seam], package: Path) -> list[str]:
    """Returns a description of each part of these seams that the folder `package` lacks."""
    source = functools.cache(functools.partial(source_of, package))
    parsed = functools.cache(lambda module: ast.parse(source(module)).body)
    lacking: list[str] = []
    for seam in seams:
        if words := seam.mentions.split():
            lacking += [f"{x} in {seam.module}" for x in words if x not in source(seam.module)]
        else:
            lacking += _lacking(seam, parsed)
    return list(dict.fromkeys(lacking))


def removed(seams: Iterable[Seam]) -> list[str]:
    """Returns the methods that another plugin has removed from classes already imported."""
    return [
        f"{seam.cls}.{name}"
        for seam in seams
        if (loaded := getattr(sys.modules.get(seam.module), seam.cls, None)) is not None
        for name in map(method_of, seam.wraps)
        if not inspect.isroutine(getattr(loaded, name, None))
    ]


def is_edited(seams: Iterable[Seam], package: Path) -> bool:
    """Returns whether a seam's file may have changed since installation, as by a user's patch."""
    records = list(package.parent.glob(f"{package.name}-*.dist-info/RECORD"))
    paths = [_path_of(package, module) for module in {seam.module for seam in seams}]
    if len(records) != 1 or not all(path.is_file() for path in paths):
        return True
    return max(path.stat().st_mtime for path in paths) > records[0].stat().st_mtime


def refusal_text(product: str, supported: str, installed: str, lacking: list[str]) -> str:
    """Returns the refusal for an unsupported `product`, "vLLM" or "Dynamo"."""
    return (
        f"vllm-logits supports {product} {supported}, but {installed} lacks "
        f"{', '.join(lacking[:5])}. Only requests that do not ask for logits will work. "
        f"Install a supported {product}, or a newer vllm-logits."
    )


def source_of(package: Path, module: str) -> str:
    path = _path_of(package, module)
    return path.read_text(encoding="utf-8") if path.is_file() else ""


def _path_of(package: Path, module: str) -> Path:
    stem = package.joinpath(*module.split(".")[1:])
    return stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")


def _lacking(seam: Seam, parsed: Callable[[str], list[ast.stmt]]) -> Iterator[str]:
    body, owner = parsed(seam.module), seam.cls or seam.module
    if seam.cls:
        classes = {node.name: node for node in body if isinstance(node, ast.ClassDef)}
        if seam.cls not in classes:
            yield f"{seam.module}.{seam.cls}"
            return
        body = classes[seam.cls].body
    for signature in seam.wraps:
        name, parameters = method_of(signature), signature.removeprefix("async ").split()[1:]
        found = _function(name, body, parsed)
        words = [] if found is None else _signature(found, is_method=bool(seam.cls))
        first, _, others = (part.split() for part in signature.partition("..."))
        if words[: len(first)] != first:
            yield f"{owner}.{name}({', '.join(parameters).partition(', ...')[0]})"
        elif unknown := [word for word in words[len(first) :] if word not in others]:
            yield f"the {owner}.{name} that we know (it now takes {', '.join(unknown)})"
    if lacking := set(seam.uses.split()) - defined_names(body):
        yield from (f"{owner}.{name}" for name in sorted(lacking - instance_attributes(body)))


def _function(
    name: str, body: list[ast.stmt], parsed: Callable[[str], list[ast.stmt]]
) -> ast.FunctionDef | ast.AsyncFunctionDef | None:
    """Finds the last definition of this name, and follows an import to it."""
    for node in reversed(body):
        if isinstance(node, _FUNCTIONS) and node.name == name:
            return node
        if isinstance(node, ast.ImportFrom) and any(alias.name == name for alias in node.names):
            return _function(name, parsed(node.module or ""), parsed)
    return None


def _signature(function: ast.FunctionDef | ast.AsyncFunctionDef, is_method: bool) -> list[str]:
    """Returns a function's signature as words, in the notation of `Seam.wraps`."""
    given = function.args
    words = ["async"] * isinstance(function, ast.AsyncFunctionDef) + [function.name]
    words += [each.arg for each in (*given.posonlyargs, *given.args)][is_method:]
    words += [f"*{given.vararg.arg}"] if given.vararg else []
    words += [each.arg for each in given.kwonlyargs]
    return words + ([f"**{given.kwarg.arg}"] if given.kwarg else [])


def defined_names(statements: list[ast.stmt]) -> set[str]:
    """Returns the names that a module or class body defines or imports, even inside an `if`."""
    names = set()
    for node in statements:
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                names.add(name)
            case ast.AnnAssign(ast.Name(name)) | ast.Assign([ast.Name(name)]):
                names.add(name)
            case ast.ImportFrom(names=aliases):
                names |= {alias.asname or alias.name for alias in aliases}
            case ast.If(body=body, orelse=orelse):
                names |= defined_names(body + orelse)
    return names


def instance_attributes(body: list[ast.stmt]) -> set[str]:
    found = (x for node in body for x in ast.walk(node) if isinstance(x, ast.Attribute))
    return {node.attr for node in found if getattr(node.value, "id", None) == "self"}
