"""Looks for the seams in the installed vLLM, without importing any of it.

Importing a worker's modules in the front process could start CUDA there.
"""

import ast
import inspect
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from vllm_logits.plugin.seams import Seam


def missing(seams: Iterable[Seam], package: Path) -> list[str]:
    """Names what the vLLM in the folder `package` lacks."""
    return [name for seam in seams for name in _lacking(seam, _statements(package, seam.module))]


def _lacking(seam: Seam, module: list[ast.stmt]) -> Iterator[str]:
    if not seam.cls:
        imports = (node for node in module if isinstance(node, ast.ImportFrom))
        imported = {alias.asname or alias.name for node in imports for alias in node.names}
        yield from (f"{seam.module}.{name}" for name in seam.wraps if name not in imported)
        return
    classes = {node.name: node for node in module if isinstance(node, ast.ClassDef)}
    if (source := classes.get(seam.cls)) is None:
        yield f"{seam.module}.{seam.cls}"
        return
    methods = {
        node.name: [argument.arg for argument in node.args.args[1:]]
        for node in source.body
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    }
    loaded = getattr(sys.modules.get(seam.module), seam.cls, None)
    for method, *parameters in map(str.split, seam.wraps):
        # Another plugin may have removed it since it was imported.
        removed = loaded is not None and not inspect.isroutine(getattr(loaded, method, None))
        if removed or method not in methods or methods[method][: len(parameters)] != parameters:
            yield f"{seam.cls}.{method}({', '.join(parameters)})"
    if seam.uses:
        known = methods.keys() | _attributes(source)
        yield from (f"{seam.cls}.{name}" for name in seam.uses.split() if name not in known)


def _statements(package: Path, module: str) -> list[ast.stmt]:
    stem = package.joinpath(*module.split(".")[1:])
    for path in (stem.with_suffix(".py"), stem / "__init__.py"):
        if path.is_file():
            return ast.parse(path.read_bytes()).body
    return []


def _attributes(source: ast.ClassDef) -> set[str]:
    names = set()
    for node in ast.walk(source):
        match node:
            case ast.Attribute(ast.Name("self"), name) | ast.AnnAssign(ast.Name(name)):
                names.add(name)
    return names
