"""Looks for the seams in the installed vLLM, without importing any of it.

Importing a worker's modules in the front process could start CUDA there.
"""

import ast
import inspect
import sys
from collections.abc import Iterable
from pathlib import Path

from vllm_logits.plugin.seams import Seam


def missing(seams: Iterable[Seam], package: Path) -> list[str]:
    """Names what the vLLM in the folder `package` lacks."""
    lacking = []
    for seam in seams:
        if (source := _find_class(package, seam)) is None:
            lacking.append(f"{seam.module}.{seam.cls}")
            continue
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
                lacking.append(f"{seam.cls}.{method}({', '.join(parameters)})")
        if seam.uses:
            known = methods.keys() | _attributes(source)
            lacking += [f"{seam.cls}.{name}" for name in seam.uses.split() if name not in known]
    return lacking


def _find_class(package: Path, seam: Seam) -> ast.ClassDef | None:
    stem = package.joinpath(*seam.module.split(".")[1:])
    for path in (stem.with_suffix(".py"), stem / "__init__.py"):
        if path.is_file():
            for node in ast.parse(path.read_bytes()).body:
                if isinstance(node, ast.ClassDef) and node.name == seam.cls:
                    return node
    return None


def _attributes(source: ast.ClassDef) -> set[str]:
    names = set()
    for node in ast.walk(source):
        match node:
            case ast.Attribute(ast.Name("self"), name) | ast.AnnAssign(ast.Name(name)):
                names.add(name)
    return names
