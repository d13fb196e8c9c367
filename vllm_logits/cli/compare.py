"""`vllm-logits compare`: measures how far one model's logits are from another's."""

import contextlib
import functools
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from vllm_logits import files
from vllm_logits.cli import compare_output, engine
from vllm_logits.cli.compare_sides import Side, dumps_of
from vllm_logits.cli.terminal import (
    check_writable,
    fail,
    flags_without_secrets,
    needing,
    reporting,
    without_secrets,
)
from vllm_logits.store import Store, open_store
from vllm_logits.store import compare as comparing

_file = functools.partial(Option, metavar="FILE")
_flags = functools.partial(Option, metavar="FLAGS")


def compare(
    context: typer.Context,
    a: Annotated[
        str, Argument(help="The reference: a store, or with --corpus a model or a server's URL.")
    ],
    b: Annotated[str, Argument(help="A store of the same texts, a model or a URL.")],
    corpus: Annotated[str | None, _file(help="Run two models on this input, in turn.")] = None,
    a_flags: Annotated[str, _flags("--a", help="Flags for A alone, in one quoted text.")] = "",
    b_flags: Annotated[str, _flags("--b", help="Flags for B alone.")] = "",
    api_key: engine.ApiKey = None,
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
    sides = [Side.read(a, "--a", a_flags), Side.read(b, "--b", b_flags)]
    if corpus is None and (flags := [*context.args, *sides[0].flags, *sides[1].flags]):
        raise typer.BadParameter(f"{without_secrets(flags[0])} is not an option for two stores.")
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
            folders = stack.enter_context(dumps_of(sides, corpus, context.args, api_key))
        elif not any(map(Path.is_dir, folders)) or any(side.is_server for side in sides):
            names = without_secrets(f"{a} and {b}")
            fail(f"{names} are not folders of stores. For models or servers, give --corpus FILE.")
        stores = [open_store(folder) for folder in folders]
        if per_token is None:
            result = comparing.compare(stores[0], stores[1])
        else:
            with files.replacing(per_token) as partial, partial.open("w") as lines:
                write = functools.partial(compare_output.write_positions, lines)
                result = comparing.compare(stores[0], stores[1], write)
        for name, side, store in zip("ab", sides, stores, strict=True):
            given, model = without_secrets(side.given), store.manifest["settings"]["model"]
            result.report[name] = given if corpus and not side.is_server else f"{given} ({model})"
            result.report[f"{name}_flags"] = flags_without_secrets(side.flags)
            result.report[f"{name}_precision"] = _precision(store)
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
