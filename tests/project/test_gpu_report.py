"""The report that `make test-gpu` writes."""

import subprocess
import sys

import pytest
from support import gpu_report


@pytest.mark.wide
def test_every_step_passes_within_its_time(tmp_path):
    command = [sys.executable, "-m", "support.gpu_report", report := tmp_path / "report.md"]
    assert subprocess.run(command).returncode == 0, report.read_text()
    assert report.read_text().count(": passed, in") == len(gpu_report.STEPS)
    assert "stock over ours" in report.read_text()


def test_a_step_that_fails_or_hangs_is_reported_and_the_rest_run(tmp_path, monkeypatch):
    scripts = ("raise OSError(1234)", "import time; time.sleep(99)", "print(5678)")
    steps = [(f"Step {i}", f"-c '{script}'", 2, 1) for i, script in enumerate(scripts)]
    monkeypatch.setattr(gpu_report, "STEPS", steps)
    assert gpu_report.main(report := tmp_path / "report.md") == 1
    for part in ("0: FAILED", "OSError: 1234", "1: ran out of time", "2: passed", "5678"):
        assert part in report.read_text()
