"""The examples of docs/http.md, as written but for the server's address."""

import json
import subprocess

from support.docs import code_blocks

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
