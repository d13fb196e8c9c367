"""Starts vLLM for a command."""

import contextlib
import os
from collections.abc import Iterator
from typing import Annotated, Any

import torch
import typer

from vllm_logits.cli.terminal import fail, say

Model = Annotated[str, typer.Argument(help="A Hugging Face model name, or a folder.")]
Verbose = Annotated[bool, typer.Option("--verbose", help="Show vLLM's log.")]


def announce(model: str) -> None:
    """Call before vLLM is imported. This is the one place that picks the CPU fallback unasked."""
    if model.startswith("-"):
        fail(f"{model} is not a model. Put the command's arguments first, and vLLM's flags last.")
    if not os.environ.get("LOGITS_DEVICE") and torch.accelerator.device_count() == 0:
        say("No GPU found: using the slow CPU fallback (LOGITS_DEVICE=cpu).")
        os.environ["LOGITS_DEVICE"] = "cpu"
    say(f"Loading {model} ...")


def engine_args(model: str, arguments: list[str], **defaults: Any) -> Any:
    """vLLM's `EngineArgs`, from the flags that `vllm serve` takes for its engine."""
    from vllm import EngineArgs

    if not arguments:
        return EngineArgs(model=model, **defaults)
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def reject(message: str) -> None:
        raise typer.BadParameter(f"{message} (quote a text that has spaces)")

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(allow_abbrev=False))
    parser.set_defaults(model=model, **defaults)
    parser.error = reject
    return EngineArgs.from_cli_args(parser.parse_args(arguments))


@contextlib.contextmanager
def running(args: Any) -> Iterator[Any]:
    from vllm import LLM

    # A command that runs once gains nothing from a second process.
    os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    llm = LLM.from_engine_args(args)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def prompt_logits(llm: Any, token_ids: list[int], view: dict[str, Any]) -> Any:
    from vllm import SamplingParams

    params = SamplingParams(max_tokens=1, temperature=0, extra_args={"logits": {"prompt": view}})
    [output] = llm.generate({"prompt_token_ids": token_ids}, params, use_tqdm=False)
    if output.outputs[0].finish_reason == "error":
        raise RuntimeError(output.outputs[0].stop_reason)
    return output.prompt_logits
