"""Prints how the code that we wrap or stand in for differs between two releases of vLLM.

    python tools/diff_vllm.py OLD NEW

Each argument is a folder that holds a `vllm` package, which is read and not imported.
`make diff-vllm-newest` fetches both. A function's diff includes the functions of its own module
that it calls, such as its Triton kernels.
"""

import ast
import difflib
import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm_logits import cpu
from vllm_logits.cpu import stand_ins
from vllm_logits.plugin.compat import survey, versions
from vllm_logits.plugin.compat.seams import method_of

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def main(old: Path, new: Path) -> None:
    names, changed = sorted({*wrapped(), *stand_ins.replaced(), *overridden()}), 0
    for name in names:
        before, after = (source_of(name, folder / "vllm").splitlines() for folder in (old, new))
        labels = f"{old.name} {name}", f"{new.name} {name}"
        if lines := list(difflib.unified_diff(before, after, *labels, lineterm="")):
            changed += 1
            print(*lines, "", sep="\n")
    print(f"{changed} of {len(names)} definitions differ.")
    for lacking in survey.missing(versions.seams(versions.NEWEST), new / "vllm"):
        print(f"{new.name} lacks {lacking}")


def wrapped() -> Iterator[str]:
    """Yields the functions and methods that the plugin wraps in the newest release."""
    for seam in versions.seams(versions.NEWEST):
        for signature in seam.wraps:
            yield f"{seam.module}:{seam.cls}.{method_of(signature)}".replace(":.", ":")


def overridden() -> Iterator[str]:
    """Yields the methods that the CPU fallback's subclasses of vLLM's classes define."""
    for file in Path(cpu.__file__).parent.glob("*.py"):
        body = ast.parse(file.read_text()).body
        imports = (node for node in body if isinstance(node, ast.ImportFrom))
        modules = {alias.name: node.module or "" for node in imports for alias in node.names}
        for cls in (node for node in body if isinstance(node, ast.ClassDef)):
            for base in (ast.unparse(each).partition("[")[0] for each in cls.bases):
                if modules.get(base, "").startswith("vllm."):
                    methods = (node.name for node in cls.body if isinstance(node, ast.FunctionDef))
                    yield from (f"{modules[base]}:{base}.{method}" for method in methods)


def source_of(name: str, package: Path) -> str:
    """Returns the source of "module", "module:function" or "module:Class.method", if it exists."""
    module, _, path = name.partition(":")
    text, tree = _parsed(package, module)
    if not path:
        return text
    node: Any = tree
    for part in path.split("."):
        node = _definitions(node).get(part)
    functions = {k: v for k, v in _definitions(tree).items() if not isinstance(v, ast.ClassDef)}
    found = [] if node is None else [node]
    for each in found:  # The list grows as further calls are found.
        used = {child.id for child in ast.walk(each) if isinstance(child, ast.Name)}
        found += [
            function for k, function in functions.items() if k in used and function not in found
        ]
    lines = text.splitlines()
    return "\n\n".join("\n".join(lines[each.lineno - 1 : each.end_lineno]) for each in found)


@functools.cache
def _parsed(package: Path, module: str) -> tuple[str, ast.Module]:
    return (text := survey.source_of(package, module)), ast.parse(text)


def _definitions(node: ast.AST | None) -> dict[str, ast.stmt]:
    return {each.name: each for each in getattr(node, "body", ()) if isinstance(each, _DEFINITIONS)}


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
