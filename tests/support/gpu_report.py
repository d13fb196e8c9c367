"""Runs the checks that matter on a GPU, and writes a report to share. This is `make test-gpu`.

It downloads no model. Without a GPU it runs what it can on the CPU fallback.
"""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from support.docs import ROOT

SECONDS = 460  # This is the time limit for all the steps together.
PYTEST = "-m pytest -q --tb=short --show-capture=no -rs -p no:cacheprovider"
# Each step has a title, arguments for Python, a time limit in seconds, and the number of final
# lines of its output that the report keeps if it passes.
STEPS = (
    ("Installation", "-c 'from vllm_logits.cli import main; main()' doctor", 60, 12),
    (
        "Kernels",
        f"{PYTEST} compute/test_staging.py compute/test_triton.py compute/test_chunks.py "
        "-k 'ring or their_check or (triton and not compile)'",
        120,
        4,
    ),
    (
        "Engines",
        f"{PYTEST} plugin/worker/test_gpu.py plugin/frontend/test_self_check.py "
        "-k 'gpu or runs_once'",
        300,
        8,
    ),
    ("Beside stock vLLM", "../benchmarks/jobs.py wide --rounds 1", 300, 12),
)


def run(arguments, seconds):
    """Runs Python. Returns its exit status, or None if time ran out, and what it printed."""
    env = os.environ | {"HF_HUB_OFFLINE": "1"}
    env |= {} if torch.cuda.device_count() else {"LOGITS_DEVICE": "cpu"}
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        options = {"cwd": ROOT / "tests", "env": env, "stdout": out, "stderr": errors}
        command = f"exec '{sys.executable}' {arguments}"
        with subprocess.Popen(command, shell=True, start_new_session=True, **options) as process:
            try:
                status = process.wait(seconds)
            except subprocess.TimeoutExpired:
                status = None
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
        for file in (out, errors):
            file.seek(0)
        return status, out.read() + (errors.read() if status != 0 else "")


def main(report):
    began, passed = time.monotonic(), True
    where = "a GPU" if torch.cuda.device_count() else "the CPU fallback, as there is no GPU"
    parts = [f"# vllm-logits on {where}", "Report format 1."]
    for title, arguments, most, lines in STEPS:
        print(f"{title} ...", end=" ", flush=True)
        start = time.monotonic()
        status, printed = run(arguments, max(1, min(most, began + SECONDS - start)))
        verdict = {0: "passed", None: "ran out of time"}.get(status, "FAILED")
        print(verdict := f"{verdict}, in {time.monotonic() - start:.0f} s")
        passed &= status == 0
        kept = [line for line in printed.splitlines() if not re.match(r"ok +seam|\s*$", line)]
        text = "\n".join(kept[-(lines if status == 0 else 120) :]).replace(str(Path.home()), "~")
        parts.append(f"## {title}: {verdict}\n\n````text\n{text}\n````")
        report.write_text("\n\n".join(parts) + "\n")
    print(f"The report is in {report}.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).absolute()))
