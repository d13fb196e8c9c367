"""Runs the two sides of `compare --corpus`, each a model or a server, into temporary stores."""

import contextlib
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from vllm_logits.cli import engine
from vllm_logits.cli.dump import NO_HEAD_STATUS
from vllm_logits.cli.terminal import engine_log, fail, say, without_secrets
from vllm_logits.client import ServerError, discovery
from vllm_logits.dump.model_info import fingerprint
from vllm_logits.store.compare import check_same_tokenizer

_DUMP = (sys.executable, "-P", "-m", "vllm_logits.cli", "dump")
# These flags would change the texts, replace a model, or keep no rows to compare.
_REFUSED = ("--generate", "--server", "--sparse", "--model")
_TOP_K = 128  # A server that gives neither hidden states nor dense rows is asked for this many.


@dataclass
class Side:
    """A model's name or a server's URL, with the flags of --a or --b."""

    given: str
    option: str
    flags: list[str]

    @classmethod
    def read(cls, given: str, option: str, flags: str) -> "Side":
        try:
            words = shlex.split(flags)
        except ValueError as error:
            fail(f"{option} cannot be split into flags: {error}.")
        if words and not words[0].startswith("-"):
            fail(f"{option} takes flags in one quoted text, as in {option} '--dtype bfloat16'.")
        return cls(given, option, words)

    @property
    def is_server(self) -> bool:
        return "://" in self.given


@contextlib.contextmanager
def dumps_of(
    sides: list[Side], corpus: str, flags: list[str], api_key: str | None
) -> Iterator[list[Path]]:
    """Yields a temporary store for each side. A process for each frees the GPU between them."""
    _check_flags(sides, flags)
    with tempfile.TemporaryDirectory(prefix="vllm-logits-") as name:
        folders = [Path(name, side) for side in "AB"]
        with engine_log("--verbose" in flags):
            plans = [_plan(*pair, api_key) for pair in zip(sides, folders, strict=True)]
            pairs = zip(sides, plans, strict=True)
            check_same_tokenizer(*(_fingerprint(side, plan, flags) for side, plan in pairs))
        # A server goes first, since it may refuse a flag, and does so at once.
        for i in sorted(range(2), key=lambda i: not sides[i].is_server):
            _dump(sides[i], plans[i], [corpus, str(folders[i])], [*flags, *sides[i].flags])
        yield folders


@dataclass
class _Plan:
    """What `dump` is given for one side. It gets `api_key` through its environment."""

    model: str
    flags: list[str]
    api_key: str | None = None


def _check_flags(sides: list[Side], shared: list[str]) -> None:
    for flags in (shared, *(side.flags for side in sides)):
        names = [x.partition("=")[0].replace("_", "-") for x in flags if x.startswith("--")]
        for name in names:
            if name in _REFUSED:
                hint = "Give its URL as A or B." if name == "--server" else "Dump each side itself."
                fail(f"{name} cannot go with --corpus. {hint}")
            if names.count(name) > 1 and name != "--exclude":
                fail(f"{name} is given twice. Give each side its own flags, with --a and --b.")
    if engine.take_flag(shared, "--tokenizer")[0] is not None:
        fail("--tokenizer goes with one side. Give it in --a or --b.")
    first, second = ((Path(side.given).resolve(), side.flags) for side in sides)
    if first == second:
        fail(
            "A and B are the same model, with the same flags. Give each its own, as in "
            "--a '--dtype float32' --b '--dtype bfloat16'."
        )


def _plan(side: Side, folder: Path, api_key: str | None) -> _Plan:
    """Chooses the view. Hidden states and a head give every logit, in a fraction of the space."""
    if not side.is_server:
        return _Plan(side.given, ["--hidden"])
    api_key = engine.take_flag(side.flags, "--api-key")[0] or api_key
    card = discovery.find(side.given, api_key, None)[1]
    model, flags = card.get("root") or card["id"], ["--server", side.given]
    if engine.take_flag(side.flags, "--head")[0] is not None:
        return _Plan(model, [*flags, "--hidden"], api_key)
    backend = engine.connect(side.given, api_key, model, say)
    if backend.observed["head_id"] is not None:
        with contextlib.suppress(ServerError):
            backend.head().save(head := folder.with_suffix(".head"))
            return _Plan(model, [*flags, "--hidden", "--head", str(head)], api_key)
    try:
        backend.client.score([0], dense=True)
    except ServerError:
        return _Plan(model, [*flags, "--top-k", str(min(_TOP_K, backend.vocab_size))], api_key)
    return _Plan(model, [*flags, "--dense"], api_key)


def _fingerprint(side: Side, plan: _Plan, shared: list[str]) -> str:
    from transformers import AutoTokenizer

    name = engine.take_flag(side.flags, "--tokenizer")[0] or plan.model
    trusts = "--trust-remote-code" in (*shared, *side.flags)
    try:
        return fingerprint(AutoTokenizer.from_pretrained(name, trust_remote_code=trusts))
    except (OSError, ValueError) as error:
        if not side.is_server:
            raise
        raise OSError(
            f"The tokenizer of {name} cannot be loaded here. Name the model's copy on this machine "
            f"or on the hub, as in {side.option} '--tokenizer NAME'. {error}"
        ) from error


def _dump(side: Side, plan: _Plan, paths: list[str], flags: list[str]) -> None:
    def run(own: list[str]) -> int:
        if "--dense" in own:
            where = Path(paths[1]).parent
            say(f"Keeping every logit of {name}, in {where}. Set TMPDIR if that lacks room.")
        env = os.environ | ({"VLLM_API_KEY": plan.api_key} if plan.api_key else {})
        command = [*_DUMP, plan.model, *paths, *own, *flags]
        return subprocess.call(command, stdout=sys.__stderr__, env=env)

    name = without_secrets(side.given)
    if (status := run(plan.flags)) == NO_HEAD_STATUS:
        status = run(["--dense"])
    if status:
        advice = " An engine's flags go in the other side's --a or --b." * (
            side.is_server and bool(flags)
        )
        fail(f"{name} could not score {paths[0]}.{advice}")
