"""Starts vLLM for a command, or connects to a server."""

import argparse
import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, TextIO

import torch
import typer

from vllm_logits.cli.terminal import fail, say, without_secrets
from vllm_logits.client import Client, discovery
from vllm_logits.client.backend import ServerBackend

Model = Annotated[str, typer.Argument(help="A Hugging Face model name, or a folder.")]
ApiKey = Annotated[str | None, typer.Option(envvar="VLLM_API_KEY", help="The server's API key.")]
Server = Annotated[
    str | None, typer.Option(metavar="URL", help="A running vllm serve, or Dynamo, to score on.")
]
Window = Annotated[int | None, typer.Option(help="Score in windows of this many tokens.")]
Stride = Annotated[int | None, typer.Option(help="The step between windows; by default, half one.")]
Verbose = Annotated[bool, typer.Option("--verbose", help="Show vLLM's log.")]


def check_not_a_flag(argument: str) -> None:
    if argument.startswith("-"):
        flag = without_secrets(argument)
        fail(f"{flag} is out of place. Put the command's arguments first, and vLLM's flags last.")


def announce(model: str, terminal: TextIO | None = None) -> None:
    """Says which model is loading, and turns on the CPU fallback if there is no GPU.

    It must be called before vLLM is imported. Outside our commands, the user turns the fallback on.
    """
    check_not_a_flag(model)
    if not os.environ.get("LOGITS_DEVICE") and torch.accelerator.device_count() == 0:
        say("No GPU found: using the slow CPU fallback (LOGITS_DEVICE=cpu).", terminal)
        os.environ["LOGITS_DEVICE"] = "cpu"
    say(f"Loading {model} ...", terminal)


def engine_args(model: str, arguments: list[str], **defaults: Any) -> Any:
    """Returns vLLM's `EngineArgs`, from the flags that `vllm serve` takes for its engine."""
    from vllm import EngineArgs

    if not arguments:
        return EngineArgs(model=model, **defaults)
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def reject(message: str) -> None:
        raise typer.BadParameter(f"{without_secrets(message)} (quote a text that has spaces)")

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(allow_abbrev=False))
    parser.set_defaults(model=model, **defaults)
    parser.error = reject
    return EngineArgs.from_cli_args(parser.parse_args(arguments))


def offer_layers(args: Any, layers: Sequence[int] | str) -> Any:
    """Adds the setting `layers` to `EngineArgs` and returns them. A user's own setting stays."""
    given = args.additional_config or {}
    if layers and isinstance(own := given.get("logits") or {}, dict):  # The engine refuses others.
        args.additional_config = given | {"logits": {"layers": layers} | own}
    return args


def numbers(text: str) -> list[int | str]:
    """Reads a flag such as `1,2,-3`. What is no integer is left for the option's own check."""
    return [int(x) if x.strip().removeprefix("-").isdecimal() else x for x in text.split(",")]


def take_flag(flags: list[str], name: str) -> tuple[str | None, list[str]]:
    """Returns the value of one flag, or None, and the other flags."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument(name, dest="value")
    try:
        found, others = parser.parse_known_args(flags)
    except argparse.ArgumentError:
        raise typer.BadParameter(f"{name} needs a value. Write it as {name}=VALUE.") from None
    return found.value, others


def keep_in_process() -> None:
    """An engine in this process starts sooner, and cannot outlive a command that is killed."""
    os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")


def start(args: Any) -> Any:
    from vllm import LLM

    keep_in_process()
    return LLM.from_engine_args(args)


@contextlib.contextmanager
def running(args: Any) -> Iterator[Any]:
    llm = start(args)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def connect(
    url: str, api_key: str | None, model: str, notify: Callable[[str], None], **options: Any
) -> ServerBackend:
    """Finds the model on a `vllm serve` or on Dynamo. `options` go to the `Client`."""
    frontend, card = discovery.find(url, api_key, model)
    client = Client(url, api_key, frontend=frontend, model=card["id"], **options)
    return ServerBackend(client, card["max_model_len"], notify)


def generate(llm: Any, text: str, **sampling: Any) -> Any:
    from vllm import SamplingParams

    return llm.generate(text, SamplingParams(**sampling), use_tqdm=False)[0]
