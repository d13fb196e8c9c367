"""`vllm-logits doctor` checks that an installation, a model or a server gives correct logits."""

import os
from collections.abc import Iterable
from typing import Annotated

import typer
from typer import Argument, Option

from vllm_logits.cli import engine
from vllm_logits.cli.terminal import engine_log, fail
from vllm_logits.doctor import Finding, installation, parity
from vllm_logits.escaping import printable


def doctor(
    context: typer.Context,
    model: Annotated[str | None, Argument(help="A model to check against transformers.")] = None,
    server: Annotated[str | None, Option(metavar="URL", help="A server to check.")] = None,
    api_key: engine.ApiKey = None,
    verbose: engine.Verbose = False,
) -> None:
    """Check the installation, and exit with 1 on trouble.

    With MODEL, also check its logits against transformers; flags after it go to vLLM's engine.
    With --server, check that server instead of the installation.
    """
    if model is not None:
        engine.check_not_a_flag(model)
    if server is not None:
        if context.args:
            fail("--server does not take the engine's flags.")
        with engine_log(verbose):
            findings = list(parity.of_server(server, api_key, model))
        all_passed = _report(findings)
    else:
        all_passed = _report(installation.examine())
        if model is not None:
            all_passed &= _report(_of_engine(model, context.args, verbose))
    print("\nNo trouble found." if all_passed else "\nThere is trouble: see above.")
    raise typer.Exit(0 if all_passed else 1)


def _of_engine(model: str, flags: list[str], verbose: bool) -> list[Finding]:
    # On a GPU, Triton would otherwise multiply float32 in TF32, which is 2e-3 off transformers.
    os.environ.setdefault("TRITON_F32_DEFAULT", "ieee")
    engine.announce(model)
    logits = {"logits": parity.OPTIONS}
    with engine_log(verbose):
        args = engine.engine_args(model, flags, max_num_seqs=1, max_model_len=128)
        with engine.running(args) as llm:
            output = engine.generate(llm, parity.TEXT, extra_args=logits, **parity.SAMPLING)
        options = {"revision": args.revision, "trust_remote_code": args.trust_remote_code}
        return [parity.against_transformers(output, model, **options)]


def _report(findings: Iterable[Finding]) -> bool:
    """Prints the findings, and returns whether all of them passed."""
    all_passed = True
    for finding in findings:
        all_passed &= finding.passed
        status = "ok" if finding.passed else "TROUBLE"
        print(f"{status:<8}{finding.subject:<13}{printable(finding.detail)}", flush=True)
    return all_passed
