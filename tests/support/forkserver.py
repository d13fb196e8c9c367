"""Runs a Python program in a process forked from one that has already imported vLLM.

A new interpreter needs about 15 seconds to import vLLM. The test process cannot serve as the
parent here, because our plugin has wrapped its vLLM. multiprocessing's fork server has no plugin
loaded, so its children start as a new interpreter would, with or without ours.
"""

import contextlib
import multiprocessing
import multiprocessing.forkserver
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

PRELOAD = ["support.preloaded", "vllm.entrypoints.cli.serve", "vllm.entrypoints.cli.benchmark.main"]
# With one arena, glibc can return all freed memory, which the tests of a server's memory need.
ONE_ARENA = {"MALLOC_ARENA_MAX": "1"}
# Variables with these prefixes are read when a process starts, or when it imports vLLM.
READ_EARLY = ("HF_HUB_OFFLINE", "LD_PRELOAD", "LOGITS_DEVICE", "MALLOC_", "OMP_", "VLLM_LOGGING_")


def _read_early(env):
    return {name: value for name, value in (ONE_ARENA | env).items() if name.startswith(READ_EARLY)}


_USUAL = _read_early(dict(os.environ))


def _can_fork(env):
    """Says whether a forked process would honour `env`. Benchmarks and GPUs never get one."""
    in_a_test = "PYTEST_CURRENT_TEST" in env
    return in_a_test and env.get("LOGITS_DEVICE") == "cpu" and _read_early(env) == _USUAL


class _Forked:
    """A child of the fork server, with those members of `subprocess.Popen` that tests use."""

    def __init__(self, command, env, stdout, stderr):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOAD)
        with mock.patch.dict(os.environ, ONE_ARENA):
            multiprocessing.forkserver.ensure_running()
        arguments = (list(map(str, command)), env, stdout.name, stderr.name)
        self._process = context.Process(target=_main, args=arguments)
        self._process.start()
        self.pid, self.terminate = self._process.pid, self._process.terminate

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self._process.name, timeout)
        return self.poll()


def _main(command, env, *outputs):
    os.setsid()
    for descriptor, path in enumerate(outputs, start=1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = command
    runpy.run_path(command[0], run_name="__main__")


@contextlib.contextmanager
def started(command, env, stdout, stderr, fork=True):
    """Starts a Python script in a session of its own, and ends that whole session afterwards.

    `command` is the script's path and its arguments, `env` is added to this process's environment,
    and `stdout` and `stderr` are named files. With `fork=False`, the script is run as a program,
    in the new interpreter that its first line names.
    """
    env = os.environ | env
    if fork and _can_fork(env):
        process = _Forked(command, env, stdout, stderr)
    else:
        command = [sys.executable, *command] if fork else command
        options = {"stdout": stdout, "stderr": stderr, "start_new_session": True}
        process = subprocess.Popen(command, env=env, **options)
    try:
        yield process
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(15)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def run_python(code, *arguments, env=None):
    """Runs `code` as a script, with `env` added to the environment. Returns a CompletedProcess."""
    new_file = tempfile.NamedTemporaryFile
    with new_file(suffix=".py") as script, new_file() as out, new_file() as err:
        Path(script.name).write_text(code)
        with started([script.name, *arguments], env or {}, out, err) as process:
            status = process.wait(400)
        texts = (Path(file.name).read_text() for file in (out, err))
        return subprocess.CompletedProcess(arguments, status, *texts)
