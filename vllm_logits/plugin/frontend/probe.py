"""Builds the self-check's short requests, and compares their rows with vLLM's own logprobs.

A seed and logprobs turn off some of vLLM's fast paths. So the first request, which has both, is
followed by two that have neither: one for `output` rows, and one for `processed` rows.
"""

from importlib.metadata import entry_points
from typing import Any

import torch

from vllm_logits.checks import OptionError
from vllm_logits.head.fetch import TOLERANCES
from vllm_logits.logits import Logits
from vllm_logits.plugin.frontend.admit import SpecMaker, with_spec
from vllm_logits.request.options import LogitsParams, View
from vllm_logits.request.settings import Settings

_PROMPT_TOKENS, _GENERATED_TOKENS, _TOP = 12, 3, 5
_SAMPLING = {"temperature": 0.5, "top_k": _TOP, "top_p": 0.9}

ProbeRequest = tuple[Any, Any]  # A prompt and its sampling params.


def requests(config: Any) -> list[ProbeRequest]:
    """Returns the requests in the order to run them, or none if there is nothing to compare."""
    from vllm import SamplingParams
    from vllm.inputs import tokens_input

    model, settings = config.model_config, Settings.of(config)
    length = max(1, min(_PROMPT_TOKENS, model.max_model_len - _GENERATED_TOKENS))
    ids = [(1000 + 37 * i) % model.get_vocab_size() for i in range(length)]
    top = min(_TOP, model.get_vocab_size(), settings.ids_per_row)
    # No user sees these rows, so allowed_views matters only for avoiding an uncompiled kernel.
    view = View(dense=True, top_k=int(top) if "top_k" in settings.allowed_views else None)
    maker = SpecMaker(config, settings=Settings())

    def make(wanted: LogitsParams, **options: Any) -> list[ProbeRequest]:
        """Returns one request, or none if the engine's mode does not support these rows."""
        common = {"max_tokens": _GENERATED_TOKENS, "ignore_eos": True, "detokenize": False}
        params = SamplingParams(**common, **options)
        try:
            return [(tokens_input(ids), with_spec(params, maker.make(params, length, wanted)))]
        except OptionError:
            return []

    # We ask for 5 logprobs and 1 prompt logprob, as vLLM has compiled its kernels for those.
    most = _TOP if model.max_logprobs < 0 else model.max_logprobs
    # A logits processor may change what vLLM reports for a generated token.
    has_generated = most >= _TOP and model.logprobs_mode.startswith("raw")
    options: dict[str, Any] = {"seed": 0, "logprobs": _TOP if has_generated else None}
    options |= {"top_k": 1} if model.return_sampling_mask else {"temperature": 0}
    first = make(LogitsParams(prompt=view, output=view), **options, prompt_logprobs=min(1, most))
    if not first and has_generated:
        first = make(LogitsParams(output=view), **options)
    later = (LogitsParams(output=view), LogitsParams(output=view, processed=view))
    return first and first + [request for wanted in later for request in make(wanted, **_SAMPLING)]


def mismatch(outputs: list[Any], model_config: Any) -> str | None:
    """Returns a description of what is wrong with the finished requests' rows, or None."""
    (first, *unseeded), rounding = outputs, TOLERANCES[model_config.dtype]
    if cause := _logprob_mismatch(first, rounding):
        return cause
    checked = first.outputs[0].logits.dense[0].float()
    for choice in (output.outputs[0] for output in unseeded):
        parts = {"output": choice.logits, "processed": choice.processed_logits}
        for part, rows in parts.items():
            if rows is not None and (cause := _kernel_mismatch(part, rows, choice.token_ids)):
                return cause
        if not _is_close(choice.logits.dense[0].float(), checked):
            return "our output row 0 changes when the request has no seed and no logprobs"
        # A user's own logits processor may do anything to a row.
        own = model_config.logits_processors or entry_points(group="vllm.logits_processors")
        is_plain = choice.processed_logits is not None and not own
        if is_plain and not _follows_sampling(choice.processed_logits, choice.logits, rounding):
            return "our processed rows do not follow from the output rows and the sampling options"
    return None


def _logprob_mismatch(output: Any, rounding: float) -> str | None:
    [choice] = output.outputs
    parts = {"output": (choice.logits, choice.token_ids, choice.logprobs or ())}
    if (rows := output.prompt_logits) is not None and len(rows) > 1:
        parts["prompt"] = (rows[:-1], output.prompt_token_ids[1:], output.prompt_logprobs[1:])
    for part, (rows, tokens, logprobs) in parts.items():
        if cause := _kernel_mismatch(part, rows, tokens):
            return cause
        for number, entries in enumerate(logprobs):
            row = rows.dense[number].float()
            if not (error := _error(row, entries, part == "output")) <= _tolerance(row, rounding):
                return f"our {part} row {number} is {error:.3g} off vLLM's own log-probabilities"
    return None


def _follows_sampling(processed: Any, raw: Any, rounding: float) -> bool:
    """Checks that each row is the raw row's top k, scaled by temperature, with the token in it."""
    for row, own in zip(processed.dense, raw.dense.float(), strict=True):
        kept = row[is_kept := row != -torch.inf]
        if not len(kept) or (kept > kept.min()).sum() >= _TOP:
            return False
        untempered, slack = kept * _SAMPLING["temperature"], _tolerance(own, rounding)
        if not torch.allclose(untempered, own[is_kept], 0, slack, equal_nan=True):
            return False
    return bool(processed.target_logits.isfinite().all())


def _is_close(row: torch.Tensor, expected: torch.Tensor) -> bool:
    """Compares two runs of one row loosely, since an MoE may route it differently in each batch."""
    row, expected = (each.nan_to_num(0, 0, 0) for each in (row, expected))
    return bool((row - expected).abs().mean() <= expected.std(correction=0) / 2 + 1e-5)


def _tolerance(row: torch.Tensor, rounding: float) -> float:
    return rounding * float(row.nan_to_num(0, 0, 0).abs().max()) + 1e-5


def _error(row: torch.Tensor, entries: dict[int, Any], is_shifted: bool) -> float:
    """Returns the largest difference between a `[V]` row and vLLM's logprobs for it.

    With `is_shifted`, a constant offset is ignored: vLLM's masks renormalise a generated row.
    """
    theirs = torch.tensor([entry.logprob for entry in entries.values()])
    if not len(gaps := (row[list(entries)] - theirs)[theirs.isfinite()]):
        return 0.0
    if is_shifted:
        return float(gaps.max() - gaps.min())
    # With logprobs_mode="raw_logits", vLLM's "logprobs" are logits.
    return float(torch.minimum(gaps.abs().max(), (gaps - row.logsumexp(0)).abs().max()))


def _kernel_mismatch(part: str, rows: Logits, tokens: list[int]) -> str | None:
    """Recomputes our kernels' arrays from the dense logits, and describes any that differs."""
    assert rows.dense is not None
    dense, ids = rows.dense.float(), torch.tensor(tokens)
    wanted = {"target_ids": ids, "target_logits": dense.gather(1, ids[:, None])[:, 0]}
    wanted["logsumexp"] = dense.logsumexp(1)
    if rows.top_ids is not None:
        wanted["top_logits"] = dense.topk(rows.top_ids.shape[1]).values
    for name, want in wanted.items():
        if not torch.allclose(rows.arrays()[name].to(want), want, 0, 1e-3, equal_nan=True):
            return f"the {name} of our {part} rows do not follow from their logits"
    return None
