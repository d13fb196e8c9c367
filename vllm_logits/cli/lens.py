"""`vllm-logits lens`: the token that each layer of a model would predict, at each position."""

from pathlib import Path
from typing import Annotated

import torch
import typer
from typer import Argument, Option

from vllm_logits.checks import OptionError
from vllm_logits.cli import engine, lens_output
from vllm_logits.cli.lens_output import Predictions
from vllm_logits.cli.score import read_text
from vllm_logits.cli.terminal import check_writable, engine_log, fail, needing, reporting, say
from vllm_logits.plugin import offered_layers
from vllm_logits.plugin.frontend import chat_renderer
from vllm_logits.request.layers import read_layers
from vllm_logits.scoring.engine_backend import score
from vllm_logits.tokens import Encoder, Input
from vllm_logits.vocabulary import Vocabulary

_MOST_POSITIONS = 64  # More would be unreadable, in a table or a picture.


def lens(
    context: typer.Context,
    model: engine.Model,
    text: Annotated[str, Argument(help="The text to read; - reads standard input.")],
    layers: Annotated[str, Option(metavar="K,K", help="The layers to show.")] = "all",
    start: Annotated[
        int, Option(help="The first position to show; negative counts from the end.")
    ] = 0,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Also draw a heat map.")] = None,
    verbose: engine.Verbose = False,
) -> None:
    """Show each layer's best next token at each position: the logit lens.

    Flags after TEXT that are not listed here go to vLLM's engine, such as --dtype bfloat16.
    """
    with reporting():
        text = read_text(text, None)
        try:
            chosen = None if layers == "all" else read_layers(engine.numbers(layers))
        except OptionError as error:
            fail(f"--layers {error.problem}")
        if plot is not None:
            check_writable(plot)
            with needing("plot"):
                lens_output.check_format(plot)
    engine.announce(model)
    with engine_log(verbose):
        found = _predict(model, text, chosen, start, context.args)
    lens_output.show(found)
    if plot is not None:
        with reporting():
            lens_output.plot(found, model, plot)
        say(f"Saved the heat map to {plot}")


def _predict(
    model: str, text: str, chosen: tuple[int, ...] | None, start: int, flags: list[str]
) -> Predictions:
    args = engine.engine_args(model, flags, enforce_eager=True, max_num_seqs=8)
    tokenizer = chat_renderer.tokenizer_of(args.create_model_config())
    token_ids = Encoder(lambda: tokenizer)(Input(text)).ids.tolist()
    if not 0 < len(shown := token_ids[start:]) <= _MOST_POSITIONS:
        raise OptionError(
            f"The text has {len(token_ids):,} tokens,",
            f"and a lens shows 1 to {_MOST_POSITIONS} positions. Give a --start such as "
            f"-{min(len(token_ids), _MOST_POSITIONS)}, to show the last ones.",
        )
    if args.max_model_len is None:
        args.max_model_len = max(16, len(token_ids) + 1)  # vLLM generates one more.
    with engine.running(engine.offer_layers(args, chosen or "all")) as llm:
        offered = offered_layers.of(llm.llm_engine.vllm_config)
        layers = sorted(offered.find_all("--layers", chosen or offered.layers))
        views = [{"lens": layer} for layer in layers]
        results = score(llm, [token_ids] * len(layers), views=views, top_k=1, start=start)
    label = Vocabulary(tokenizer).label
    return Predictions(
        layers,
        tokens=list(map(label, shown)),
        best=[list(map(label, rows.top_ids[:, 0].tolist())) for rows in results],
        probabilities=torch.stack([rows.top_logprobs[:, 0] for rows in results]).exp().tolist(),
    )
