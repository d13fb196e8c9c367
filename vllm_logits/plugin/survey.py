"""Looks for the seams in the installed vLLM, without importing any of it.

Importing a worker's modules in the front process could start CUDA there.
"""

import ast
import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from vllm_logits.plugin.seams import Seam, method_of

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def missing(seams: Iterable[Seam], package: Path) -> list[str]:
    """Names what the vLLM in the folder `package` lacks."""
    source = functools.cache(functools.partial(source_of, package))
    parsed = functools.cache(lambda module: ast.parse(source(module)).body)
    lacking: list[str] = []
    for seam in seams:
        if words := seam.mentions.split():
            lacking += [f"{x} in {seam.module}" for x in words if x not in source(seam.module)]
        else:
            lacking += _lacking(seam, parsed(seam.module))
    return list(dict.fromkeys(lacking))


def refusal_text(product: str, supported: str, installed: str, lacking: list[str]) -> str:
    """`installed` names this copy of the `product`."""
    return (
        f"vllm-logits supports {product} {supported}, but {installed} lacks "
        f"{', '.join(lacking[:5])}. Only requests that do not ask for logits will work. "
        f"Install a supported {product}, or a newer vllm-logits."
    )


def _lacking(seam: Seam, module: list[ast.stmt]) -> Iterator[str]:
    if not seam.cls:
        wanted, known = [*map(method_of, seam.wraps), *seam.uses.split()], _names(module)
        yield from (f"{seam.module}.{name}" for name in wanted if name not in known)
        return
    classes = {node.name: node for node in module if isinstance(node, ast.ClassDef)}
    if (source := classes.get(seam.cls)) is None:
        yield f"{seam.module}.{seam.cls}"
        return
    methods = {node.name: node for node in source.body if isinstance(node, _FUNCTIONS)}
    loaded = getattr(sys.modules.get(seam.module), seam.cls, None)
    for signature in seam.wraps:
        name = method_of(signature)
        # Another plugin may have removed it since it was imported.
        removed = loaded is not None and not inspect.isroutine(getattr(loaded, name, None))
        if removed or name not in methods or not _has_signature(methods[name], signature):
            parameters = signature.removeprefix("async ").split()[1:]
            yield f"{seam.cls}.{name}({', '.join(parameters)})"
    if lacking := set(seam.uses.split()) - _names(source.body):
        yield from (f"{seam.cls}.{name}" for name in sorted(lacking - _attributes(source)))


def _has_signature(method: ast.FunctionDef | ast.AsyncFunctionDef, signature: str) -> bool:
    given, expected = method.args, signature.split()
    words = ["async"] * isinstance(method, ast.AsyncFunctionDef) + [method.name]
    words += [each.arg for each in (*given.posonlyargs, *given.args)][1:]
    if expected[-1] == "...":
        return words[: len(expected) - 1] == expected[:-1]
    return words == expected and not (given.vararg or given.kwonlyargs or given.kwarg)


def source_of(package: Path, module: str) -> str:
    stem = package.joinpath(*module.split(".")[1:])
    for path in (stem.with_suffix(".py"), stem / "__init__.py"):
        if path.is_file():
            return path.read_text(encoding="utf-8")
    return ""


def _names(statements: list[ast.stmt]) -> set[str]:
    """Those that a module or a class defines or imports, also under a condition."""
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
                names |= _names(body + orelse)
    return names


def _attributes(source: ast.ClassDef) -> set[str]:
    found = (node for node in ast.walk(source) if isinstance(node, ast.Attribute))
    return {node.attr for node in found if getattr(node.value, "id", None) == "self"}
