import os

import pytest
from support.commands import forked, succeeds

from vllm_logits.plugin.compat import versions
from vllm_logits.plugin.compat.seams import Seam


def test_a_healthy_installation_and_a_model(models):
    report = succeeds(forked("doctor", models["llama"], "--gpu-memory-utilization", "0.2"))
    assert report.count("ok      seam         found") == len(versions.seams())
    for line in ("ok      vLLM", "ok      kernel", "ok      parity", "No trouble found"):
        assert line in report


def without_a_seam():
    versions.SHARED.append(Seam("vllm.outputs:RequestOutput", {"gone": ""}))


@pytest.mark.parametrize(
    ("breakage", "line"),
    [
        (without_a_seam, "TROUBLE seam         missing: RequestOutput.gone()"),
        (lambda: os.environ.update(VLLM_PLUGINS="other"), "TROUBLE plugin       VLLM_PLUGINS"),
        (lambda: setattr(versions, "TESTED", "0.2"), "has not been tested"),
    ],
)
def test_trouble_is_named_with_a_non_zero_exit(breakage, line):
    done = forked("doctor", before=breakage)
    assert done.returncode == 1
    assert line in done.stdout
