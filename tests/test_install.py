"""Installs into a new environment outside the checkout, as a user would."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
UV = Path(sys.executable).parent / "uv"


@pytest.mark.wide
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_new_environment_scores_a_text(models, tmp_path, source):
    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    requirement = f"git+file://{ROOT}"
    if source == "wheel":
        run(
            UV, "build", "--python", sys.executable, "--out-dir", "dist", ROOT
        )  # by way of the sdist
        [requirement] = tmp_path.glob("dist/*.whl")
    run(UV, "venv", "--python", sys.executable, "env")
    run(UV, "pip", "install", "--python", "env", "--compile-bytecode", requirement)
    assert "perplexity" in run("env/bin/vllm-logits", "score", models["llama"], "Hello")
    paths = "from vllm_logits.kernels import native; print(native.instruction_sets())"
    assert "portable" in run("env/bin/python", "-c", paths)
