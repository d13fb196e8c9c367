"""Installs what `make wheel` built into new environments outside the checkout, as a user would."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support.docs import ROOT
from support.engines import offering
from support.models import tokens
from support.servers import OFFERS_HEAD, serve
from support.tasks import write_tasks

from vllm_logits import Client
from vllm_logits.integrations._versions import TESTED

pytestmark = pytest.mark.wide
UV = Path(sys.executable).parent / "uv"
TAG = "cp311-cp311" if sys.version_info < (3, 12) else "cp312-abi3"


def built(pattern):
    found = list(ROOT.glob(f"dist/{pattern}"))
    assert len(found) == 1, "run `make wheel` first"
    return found[0]


class Environment:
    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        self.folder, self.bin = folder, folder / "env/bin"
        self.env = os.environ | {"PATH": f"{self.bin}:{UV.parent}:{os.environ['PATH']}"}
        self.run(UV, "venv", "--python", sys.executable, "env")

    def run(self, *command):
        done = subprocess.run(
            command, cwd=self.folder, env=self.env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def install(self, *arguments):
        self.run(UV, "pip", "install", "--python", "env", *arguments)

    def check(self, model):
        assert "perplexity" in self.run(self.bin / "vllm-logits", "score", model, "Hello")
        assert "No trouble" in self.run(self.bin / "vllm-logits", "doctor")


@pytest.fixture
def new(tmp_path):
    return Environment(tmp_path)


@pytest.mark.parametrize("tag", ["cp311-cp311", "cp312-abi3"])
def test_a_wheel_is_manylinux_and_typed(tag):
    names = zipfile.ZipFile(built(f"*{tag}-manylinux*x86_64.whl")).namelist()
    assert "vllm_logits/py.typed" in names
    assert sum(".so" in name for name in names) == 1


@pytest.mark.parametrize("source", ["sdist", "git"])
def test_from_source(models, new, source):
    new.install(built("*.tar.gz") if source == "sdist" else f"git+file://{ROOT}")
    new.check(models["llama"])


def test_the_wheel_scores_and_serves(models, oracle, new):
    new.install(built(f"*{TAG}*.whl"))
    new.check(models["llama"])
    with serve(models["llama"], program=new.bin / "vllm") as server, Client(server.url) as client:
        oracle.check_prompt(client.score([tokens(9)], top_k=3)[0], tokens(9), {"top_k": 3})

        light = Environment(new.folder / "light")
        light.install("-r", ROOT / "requirements-client.txt")
        light.install("--no-deps", built(f"*{TAG}*.whl"))
        store = ROOT / "tests/data/store-v1"
        script = f"""
import importlib.util
from vllm_logits import Client, open_store
assert importlib.util.find_spec("vllm") is None
print(Client({server.url!r}).score("Hello", top_k=3), open_store({str(store)!r})[0].logits)
"""
        printed = light.run(light.bin / "python", "-c", script)
    assert "top_ids=int32[5, 3]" in printed
    assert "hidden=float32[13, 16]" in printed
    assert "100.00%" in light.run(light.bin / "vllm-logits", "compare", store, store)


def test_trl_and_the_harness_work_through_a_server_without_vllm(models, new):
    new.install(
        "-r", ROOT / "requirements-client.txt", *("".join(TESTED[x]) for x in ("trl", "eval"))
    )
    new.install("--no-deps", built(f"*{TAG}*.whl"))
    with serve(models["granite"], **OFFERS_HEAD) as server:
        script = f"""
import importlib.util
from support import distilling
from vllm_logits import Client
assert importlib.util.find_spec("vllm") is None
print(distilling.remote({models["llama"]!r}, Client({server.url!r}), "out").train())
print(distilling.on_top_k({models["llama"]!r}, {server.url!r}, None, "out").train())
"""
        assert new.run(new.bin / "python", "-c", script).count("global_step=2") == 2
        command = [new.bin / "vllm-logits", "eval", models["granite"], "--server", server.url]
        tasks = ["--include_path", write_tasks(new.folder), "--tasks", "choices"]
        assert "acc_norm" in new.run(*command, *tasks)
        (corpus := new.folder / "c.txt").write_text("One line.")
        flags = ["--server", server.url]
        assert "perplexity" in new.run(command[0], "score", models["granite"], "Hello", *flags)
        new.run(command[0], "dump", models["granite"], corpus, new.folder / "s", *flags)
        assert "One line." in new.run(command[0], "inspect", new.folder / "s", "0")


def test_transformer_lens_works_through_a_server_without_vllm(models, oracle, new):
    new.install("-r", ROOT / "requirements-client.txt", "".join(TESTED["transformer-lens"]))
    new.install("--no-deps", built(f"*{TAG}*.whl"))
    with serve(models["llama"], **offering()) as server:
        script = f"""
import importlib.util, torch
from vllm_logits import Client
from vllm_logits.integrations.transformer_lens import boot
assert importlib.util.find_spec("vllm") is None
_, cache = boot(Client({server.url!r})).run_with_cache(torch.tensor([{tokens(9)}]))
print("norm", cache["resid_post", 0].norm().item())
"""
        [norm] = re.findall(r"norm (\S+)", new.run(new.bin / "python", "-c", script))
    assert float(norm) == pytest.approx(oracle.layers(tokens(9))[:, 1].norm().item(), rel=1e-4)


def test_the_dockerfiles_steps_on_the_pinned_versions(models, new):
    """Runs the steps without Docker, with a new environment in place of the image's Python."""
    new.install("-r", ROOT / "requirements-cuda.txt")
    for step in re.findall(r"^RUN (.+)", (ROOT / "Dockerfile").read_text(), re.M):
        step = step.replace("/source", str(ROOT)).replace("/wheels", "wheels")
        new.run("sh", "-c", step.replace(" --system", "").replace("python3", "env/bin/python"))
    new.check(models["llama"])
