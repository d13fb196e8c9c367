"""Runs the `vllm-logits` command in a process of its own."""

import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from support.marking import starts_engine
from vllm_logits.cli import app
from vllm_logits.store import manifest

PROGRAM = Path(sys.executable).parent / "vllm-logits"


@starts_engine
def installed(*arguments, stdin="", env=None):
    """Runs the installed program in a new interpreter, as a user does."""
    env = {k: v for k, v in os.environ.items() if k != "LOGITS_DEVICE"} | (env or {})
    return subprocess.run(
        [PROGRAM, *arguments], env=env, input=stdin, capture_output=True, text=True, timeout=600
    )


@starts_engine
def forked(*arguments, before=None):
    """Runs the command in a fork of this process, which has already imported vLLM.

    The function `before` runs first, in the child.
    """

    def run():
        os.dup2(out.fileno(), 1)
        os.dup2(err.fileno(), 2)
        sys.stdout, sys.stderr = (os.fdopen(n, "w", closefd=False) for n in (1, 2))
        signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore it.
        if before is not None:
            before()
        app([str(argument) for argument in arguments])

    with tempfile.NamedTemporaryFile() as out, tempfile.NamedTemporaryFile() as err:
        child = multiprocessing.get_context("fork").Process(target=run)
        child.start()
        child.join(600)
        child.kill()
        texts = (Path(file.name).read_text() for file in (out, err))
        return subprocess.CompletedProcess(arguments, child.exitcode, *texts)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def at_commit(nth, action, after=False):
    """Returns a `before` for `forked` that calls `action` at a dump's nth commit of its manifest.

    It is called just before that commit, unless `after` is set, and again just after it.
    """

    def install():
        commit, count = manifest.commit, itertools.count(1)

        def watched(*arguments):
            if (now := next(count) == nth) and not after:
                action()
            commit(*arguments)
            if now:
                action()

        manifest.commit = watched

    return install


def succeeds(done):
    assert done.returncode == 0, done.stderr
    return done.stdout


def fails(done, message):
    assert done.returncode == 1, done.stderr
    assert message in done.stderr
    assert "Traceback" not in done.stderr
