"""`vllm-logits head`: saves a model's LM head, for clients that cannot load the model."""

from pathlib import Path
from typing import Annotated

import typer

from vllm_logits.cli import engine
from vllm_logits.cli.terminal import check_writable, engine_log, say
from vllm_logits.head import Head
from vllm_logits.scoring.engine_backend import score


def head(
    context: typer.Context,
    model: engine.Model,
    file: Annotated[Path, typer.Argument(help="Where to write the head, for Head.load.")],
    lens: Annotated[bool, typer.Option("--lens", help="Add the final norm, for a lens.")] = False,
    verbose: engine.Verbose = False,
) -> None:
    """Write the head that turns this model's hidden states into logits.

    Flags after FILE go to vLLM's engine. Give the server's --dtype and --revision.
    """
    check_writable(file)
    engine.announce(model)
    with engine_log(verbose):
        args = engine.engine_args(
            model, context.args, enforce_eager=True, max_num_seqs=1, max_model_len=16
        )
        with engine.running(engine.offer_layers(args, [-1] if lens else [])) as llm:
            if lens:  # This names the cause if the model does not allow one.
                score(llm, [0], lens=-1)
            found = Head.from_llm(llm)
        found.save(file)
    say(f"Saved {found!r} to {file}")
