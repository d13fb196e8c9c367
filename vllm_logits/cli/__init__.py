"""The `vllm-logits` command line."""

import typer

from vllm_logits.cli import (
    compare,
    doctor,
    dump,
    evaluate,
    export,
    head,
    inspect_store,
    lens,
    score,
)

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.info.help = "Raw logits from vLLM."
# With these settings, flags that a command does not know are kept, for vLLM's engine.
_ENGINE_ARGUMENTS = {"allow_extra_args": True, "ignore_unknown_options": True}
app.command(context_settings=_ENGINE_ARGUMENTS)(score.score)
app.command(context_settings=_ENGINE_ARGUMENTS)(lens.lens)
app.command(context_settings=_ENGINE_ARGUMENTS)(head.head)
app.command(context_settings=_ENGINE_ARGUMENTS)(dump.dump)
app.command()(inspect_store.inspect)
app.command()(export.export)
app.command(context_settings=_ENGINE_ARGUMENTS)(compare.compare)
app.command("eval", context_settings=_ENGINE_ARGUMENTS)(evaluate.evaluate)
app.command(context_settings=_ENGINE_ARGUMENTS)(doctor.doctor)


def main() -> None:
    app()
