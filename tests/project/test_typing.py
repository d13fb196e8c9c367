"""The docs' examples pass mypy, as a user would run it."""

import subprocess
import sys

import pytest
from support.docs import ROOT, code_blocks

NAMES = "api distillation dump dynamo evaluation http layers scoring store trl using-logits"
PAGES = ["README.md", *(f"docs/{name}.md" for name in NAMES.split())]
# mypy reads only the vLLM modules that the examples use. Reading them all would take minutes.
CONFIG = """
[mypy]
follow_imports = silent
[mypy-vllm.*,transformers.*,triton.*,ray.*,pandas.*,pyarrow.*,trl.*,lm_eval.*,datasets.*,transformer_lens.*]
follow_imports = skip
ignore_missing_imports = true
[mypy-vllm.entrypoints.llm,vllm.outputs,vllm.sampling_params]
follow_imports = silent
[mypy-vllm]
follow_imports = silent
"""
WRONG = """
from vllm import LLM
from vllm_logits import from_output
[out] = LLM("").generate("")
out.prompt_logits
from_output(out).top_logitz
from_output(out).dense.shap
"""


@pytest.mark.wide
def test_the_examples_pass_and_mistakes_do_not(tmp_path):
    pages = [page for page in ROOT.glob("docs/*.md") if "```python" in page.read_text()]
    assert {f"docs/{page.name}" for page in pages} == set(PAGES[1:])
    for number, page in enumerate(PAGES):
        (tmp_path / f"page{number}.py").write_text("".join(code_blocks(page, "python")))
    (tmp_path / "wrong.py").write_text(WRONG)
    (tmp_path / "mypy.ini").write_text(CONFIG)
    command = [sys.executable, "-m", "mypy", "--config-file", tmp_path / "mypy.ini", tmp_path]
    command += ["--cache-dir", tmp_path / "cache"]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    errors = [line for line in printed.splitlines() if ": error:" in line]
    assert [line.split("/")[-1].split(": ")[0] for line in errors] == [
        f"wrong.py:{line}" for line in (5, 6, 7)
    ], printed
