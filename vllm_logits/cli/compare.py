"""`vllm-logits compare`: measures how far one model's logits are from another's."""

import contextlib
import functools
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from vllm_logits import files
from vllm_logits.cli import compare_output, engine
from vllm_logits.cli.dump import NO_HEAD_STATUS
from vllm_logits.cli.terminal import check_writable, engine_log, fail, needing, reporting, say
from vllm_logits.dump.model_info import fingerprint
from vllm_logits.store import Store, open_store
from vllm_logits.store import compare as comparing

_file = functools.partial(Option, metavar="FILE")
_DUMP = (sys.executable, "-P", "-m", "vllm_logits.cli", "dump")
# These flags would change the texts, replace a model or its tokenizer, or keep no rows to compare.
_NOT_FOR_TWO_MODELS = ("--generate", "--server", "--sparse", "--model", "--tokenizer")
_DUMP_EACH = "Dump each side with its own flags, and compare the two stores."


def compare(
    context: typer.Context,
    a: Annotated[str, Argument(help="The reference: a store, or with --corpus a model.")],
    b: Annotated[str, Argument(help="A store of the same texts, or another model.")],
    corpus: Annotated[str | None, _file(help="Run two models on this input, in turn.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, not a table.")] = False,
    plot: Annotated[Path | None, _file(help="Also plot the KL.")] = None,
    per_token: Annotated[
        Path | None, _file(help="Also write each position, as JSON Lines.")
    ] = None,
) -> None:
    """KL(A || B), top-1 agreement, perplexity, and the positions that differ most.

    With --corpus, flags that are not listed here go to dump, and so to both engines.
    """
    for word in (a, b):
        engine.check_not_a_flag(word)
    if context.args and corpus is None:
        raise typer.BadParameter(f"{context.args[0]} is not an option for two stores.")
    if per_token is not None and per_token.suffix.lower() in (".csv", ".tsv", ".parquet"):
        fail("--per-token writes JSON Lines. Give a name that ends in .jsonl.")
    for file in filter(None, (plot, per_token)):
        check_writable(file)
        is_inside = file.resolve().parent in (Path(a).resolve(), Path(b).resolve())
        if is_inside and file.suffix in (".json", ".jsonl", ".safetensors"):
            fail(f"{file} could replace a file of {file.parent}. Write it to another folder.")
        if corpus is not None and file.resolve() == Path(corpus).resolve():
            fail(f"{file} is the corpus. Give another name.")
    with reporting(), contextlib.ExitStack() as stack:
        if plot is not None:
            with needing("plot"):
                import matplotlib  # noqa: F401
        folders = [Path(a), Path(b)]
        if corpus is not None:
            folders = stack.enter_context(_dumps_of([a, b], corpus, context.args))
        elif not any(map(Path.is_dir, folders)):
            fail(f"{a} and {b} are not folders of stores. For two models, give --corpus FILE.")
        stores = [open_store(folder) for folder in folders]
        if per_token is None:
            result = comparing.compare(stores[0], stores[1])
        else:
            with files.replacing(per_token) as partial, partial.open("w") as lines:
                write = functools.partial(compare_output.write_positions, lines)
                result = comparing.compare(stores[0], stores[1], write)
        for side, given, store in zip("ab", (a, b), stores, strict=True):
            model = store.manifest["settings"]["model"]
            result.report[side] = given if corpus is not None else f"{given} ({model})"
            result.report[f"{side}_precision"] = _precision(store)
        if as_json:
            print(compare_output.as_json(result.report))
        else:
            compare_output.show(result.report, folders[0])
        if plot is not None:
            compare_output.plot(result, plot)


def _precision(store: Store) -> str:
    """Names the dtypes and the quantisation, which may be all that the two sides differ in."""
    # A store from a server has no engine settings, only the dtype that the client observed.
    run = store.manifest["settings"]["engine"] | (store.manifest.get("observed") or {})
    facts = [run.get("dtype"), run.get("quantization")]
    if run.get("kv_cache_dtype") not in (None, "auto"):
        facts.append(f"KV cache in {run['kv_cache_dtype']}")
    return ", ".join(filter(None, facts)) or "unknown dtype"


@contextlib.contextmanager
def _dumps_of(models: list[str], corpus: str, flags: list[str]) -> Iterator[list[Path]]:
    """Yields a temporary store for each model. A process for each frees the GPU between them."""
    names = [flag.partition("=")[0].replace("_", "-") for flag in flags if flag.startswith("--")]
    for name in names:
        if name in _NOT_FOR_TWO_MODELS:
            fail(f"{name} cannot go with --corpus. {_DUMP_EACH}")
        if names.count(name) > 1 and name != "--exclude":
            fail(f"{name} is given twice, but all flags go to both models. {_DUMP_EACH}")
    if Path(models[0]).resolve() == Path(models[1]).resolve():
        fail(f"A and B are the same model, and all flags go to both. {_DUMP_EACH}")
    with engine_log("--verbose" in flags):
        from transformers import AutoTokenizer

        trusts = "--trust-remote-code" in flags
        tokenizers = [AutoTokenizer.from_pretrained(x, trust_remote_code=trusts) for x in models]
        comparing.check_same_tokenizer(*map(fingerprint, tokenizers))
    with tempfile.TemporaryDirectory(prefix="vllm-logits-") as name:
        folders = [Path(name, side) for side in "AB"]
        for model, folder in zip(models, folders, strict=True):
            command = [*_DUMP, model, corpus, str(folder)]
            # Hidden states and a head give every logit, in a fraction of the disk space.
            status = subprocess.call([*command, "--hidden", *flags], stdout=sys.__stderr__)
            if status == NO_HEAD_STATUS:
                say(f"Keeping every logit instead, in {name}. Set TMPDIR if that lacks room.")
                status = subprocess.call([*command, "--dense", *flags], stdout=sys.__stderr__)
            if status:
                fail(f"{model} could not score {corpus}.")
        yield folders
