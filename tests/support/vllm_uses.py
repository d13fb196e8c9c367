"""Finds the attributes that a source file may be reading from vLLM's objects.

Our source gives vLLM's objects the type `Any`, and mypy checks everything else. So an object counts
as vLLM's if it is imported from vLLM, is annotated with `Any`, or is derived from such an object.
"""

import ast
import re

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_UNTYPED = re.compile(r"\b(Any|Original|LLM|LoRARequest)\b")
# These functions return their arguments, or items of them.
_TRANSPARENT = {"copy", "enumerate", "filter", "getattr", "iter", "list", "map", "next"}
_TRANSPARENT |= {"reversed", "sorted", "tuple", "vars", "zip"}


def imports(tree):
    """Yields the module, the name and the local name of each import from vLLM."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[0] == "vllm":
            yield from ((node.module, each.name, each.asname or each.name) for each in node.names)
        elif isinstance(node, ast.Import):
            for each in (x for x in node.names if x.name.split(".")[0] == "vllm"):
                yield each.name, "", each.asname or "vllm"


def untyped_functions(tree):
    """Returns the names of the functions whose results count as vLLM's."""
    functions = (node for node in ast.walk(tree) if isinstance(node, _FUNCTIONS))
    return {node.name for node in functions if _is_untyped(node.returns)}


def attributes(tree, functions=frozenset()):
    """Yields (name, line, is_called) for each attribute of an object that may be vLLM's.

    `functions` names the functions, in any file, that return such objects.
    """
    shared = {local for *_, local in imports(tree)}  # Later also the attributes, as "self.name".
    scopes = [(node, set()) for node in _scopes(tree)]

    def is_vllms(node, names):
        match node:
            case ast.Name(name):
                return name in names or name in shared
            case ast.Attribute(value, name):
                return f"self.{name}" in shared or is_vllms(value, names)
            case ast.Call(function, arguments):
                name = getattr(function, "id", None) or getattr(function, "attr", None)
                parts = [function, *(arguments if name in _TRANSPARENT else ())]
                return name in functions or any(is_vllms(each, names) for each in parts)
            case ast.Subscript(value) | ast.Await(value) | ast.Starred(value):
                return is_vllms(value, names)
            case ast.NamedExpr(value=value) | ast.DictComp(value=value):
                return is_vllms(value, names)
            case ast.ListComp(value) | ast.SetComp(value) | ast.GeneratorExp(value):
                return is_vllms(value, names)
            case ast.IfExp(_, first, second):
                return is_vllms(first, names) or is_vllms(second, names)
            case ast.BoolOp(values=parts) | ast.Tuple(parts) | ast.List(parts):
                return any(is_vllms(each, names) for each in parts)
        return False

    def bind(target, value, names):
        """Records an assignment. A `value` of None stands for an object of vLLM's."""
        if isinstance(target, ast.Tuple | ast.List):
            is_paired = isinstance(value, ast.Tuple) and len(value.elts) == len(target.elts)
            for index, each in enumerate(target.elts):
                bind(each, value.elts[index] if is_paired else value, names)
        elif value is None or is_vllms(value, names):
            name = ast.unparse(target).lstrip("*")
            (shared if name.startswith("self.") else names).add(name)

    size = -1
    while size < (size := len(shared) + sum(len(names) for _, names in scopes)):
        for scope, names in scopes:
            for node in ast.walk(scope):
                match node:
                    case ast.arg(name, annotation) if _is_untyped(annotation):
                        names.add(name)
                    case ast.AnnAssign(target, annotation) if _is_untyped(annotation):
                        bind(target, None, names)
                        if node is scope:  # It is a field of a class.
                            shared.add(f"self.{ast.unparse(target)}")
                    case ast.Assign(targets, value):
                        for target in targets:
                            bind(target, value, names)
                    case ast.NamedExpr(target, value) | ast.comprehension(target, value):
                        bind(target, value, names)
                    case ast.For(target, value) | ast.AsyncFor(target, value):
                        bind(target, value, names)
                    case ast.withitem(value, target) if target is not None:
                        bind(target, value, names)

    called = {node.func for node in ast.walk(tree) if isinstance(node, ast.Call)}
    for scope, names in scopes:
        for node in ast.walk(scope):
            match node:
                case ast.Attribute(value, name) if is_vllms(value, names):
                    yield name, node.lineno, node in called
                case ast.Call(ast.Name("getattr" | "hasattr"), [value, ast.Constant(name), *_]):
                    if is_vllms(value, names):
                        yield name, node.lineno, False


def _scopes(node):
    """Yields each statement of a module, with classes split into their own statements."""
    for each in node.body:
        yield from _scopes(each) if isinstance(each, ast.ClassDef) else [each]


def _is_untyped(annotation):
    return annotation is not None and bool(_UNTYPED.search(ast.unparse(annotation)))
