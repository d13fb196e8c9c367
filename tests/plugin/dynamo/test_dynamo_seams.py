"""How `plugin/dynamo/` behaves with an unknown Dynamo or vLLM, and in a program without Dynamo."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ASKS = """
import asyncio, vllm_logits
from dynamo.llm.exceptions import InvalidArgument
from dynamo.vllm import handlers
from vllm.v1.engine.input_processor import InputProcessor
{change}
vllm_logits.register()
for handler in (handlers.DecodeWorkerHandler, handlers.PrefillWorkerHandler):
    try:
        asyncio.run(anext(handler.generate(None, {{"annotations": ["logits:{{}}"]}}, None)))
    except InvalidArgument as error:
        print("refused:", error)
    print("plain:", handler.generate(None, {{"annotations": []}}, None).__name__)
"""


def run(program, **env):
    done = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("_by_tokens", "", "this Dynamo lacks DecodeWorkerHandler._generate_token_mode"),
        ("_generate_token_mode", "del InputProcessor.process_inputs", "supports vLLM 0.31"),
    ],
)
def test_a_missing_seam_refuses_only_logits(tmp_path, name, change, cause):
    installed = Path(importlib.util.find_spec("dynamo.llm").origin).parents[1]
    shutil.copytree(installed, tmp_path / "dynamo", copy_function=os.symlink)
    source = (file := tmp_path / "dynamo/vllm/handlers.py").read_text()
    file.unlink()
    file.write_text(source.replace("_generate_token_mode", name))
    path = os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])
    lines = run(ASKS.format(change=change), PYTHONPATH=path).splitlines()
    assert [cause in line for line in lines if line.startswith("refused:")] == [True, True]
    assert lines.count("plain: generate") == 2


def test_other_programs_load_neither_dynamo_nor_the_adapter():
    program = "import sys, vllm_logits; vllm_logits.register(); print('loaded:', *sys.modules)"
    loaded = run(program).rpartition("loaded:")[2].split()
    assert "vllm_logits.plugin.install" in loaded
    assert [name for name in loaded if name.startswith(("dynamo", "vllm_logits.plugin.dy"))] == []
