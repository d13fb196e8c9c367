"""No test runs the benchmarks, so this one at least keeps their imports of our code alive."""

import ast
import importlib

import pytest
from support.docs import ROOT


@pytest.mark.parametrize("file", sorted((ROOT / "benchmarks").glob("*.py")), ids=lambda x: x.name)
def test_what_a_benchmark_imports_exists(file):
    for node in ast.walk(ast.parse(file.read_text())):
        module = getattr(node, "module", None) or ""
        # The integrations take long to import, and the release tests check their names.
        if module.startswith("vllm_logits") and "integrations" not in module:
            for name in node.names:
                found = hasattr(importlib.import_module(module), name.name)
                assert found or importlib.import_module(f"{module}.{name.name}")
