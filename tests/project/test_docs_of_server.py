"""The docs' examples for a server, as written but for the server's address."""

import json
import shlex
import subprocess
import sys

import pytest
from support.docs import ROOT, code_blocks
from support.models import SMOLLM
from support.servers import OFFERS_HEAD, serve
from support.tasks import TASKS, write_tasks

from vllm_logits import from_openai

ADDRESS = "http://localhost:8000"


def test_curl(server):
    commands = code_blocks("docs/http.md", "sh")
    for command, shape in zip(commands, [(24, 3), (4, 64)], strict=True):
        reply = subprocess.check_output(["sh", "-c", command.replace(ADDRESS, server.url)])
        assert from_openai(json.loads(reply)).top_ids.shape == shape


def test_python(server):
    names = {}
    for block in code_blocks("docs/http.md", "python"):
        exec(block.replace(ADDRESS, server.url), names)
    assert names["rows"][1].top_ids.shape == (11, 8)
    assert names["values"].tolist() == from_openai(names["response"]).top_logits.tolist()


@pytest.mark.wide
@pytest.mark.usefixtures("real_models")
def test_trl_the_harness_and_the_on_policy_example(tmp_path, monkeypatch):
    """A local task replaces arc_easy, which the harness would download."""
    [command] = code_blocks("docs/trl.md", "sh")
    *words, settings = shlex.split(command.replace("\\\n", ""))
    assert words == ["vllm", "serve", SMOLLM, "--api-key", "KEY", "--additional-config"]
    assert json.loads(settings) == OFFERS_HEAD["additional_config"]
    monkeypatch.setenv("VLLM_API_KEY", "KEY")
    task = write_tasks(tmp_path, {"letters": TASKS["letters"]}) / "letters.yaml"
    with serve(SMOLLM, **OFFERS_HEAD, api_key="KEY", max_num_batched_tokens=256) as server:
        command = [sys.executable, ROOT / "examples/on_policy.py", server.url]
        lines = subprocess.check_output(command, text=True).splitlines()
        losses = [float(line.split()[-1]) for line in lines]
        assert sum(losses[-3:]) / 3 < sum(losses[:3]) / 3 - 1
        monkeypatch.delenv("HF_HUB_OFFLINE")  # TRL downloads the student.
        for page, printed in (("trl", "train_loss"), ("evaluation", "acc,none")):
            script = "".join(code_blocks(f"docs/{page}.md", "python")).replace(ADDRESS, server.url)
            script = script.replace("arc_easy", str(task))
            script = script.replace('"distilled",', '"distilled", use_cpu=True, bf16=False,')
            output = subprocess.check_output(
                [sys.executable, "-c", script], cwd=tmp_path, text=True
            )
            assert printed in output
