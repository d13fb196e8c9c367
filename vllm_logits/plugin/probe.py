"""A short request for both our rows and vLLM's own log-probabilities, and their comparison."""

from typing import Any

import torch

from vllm_logits.checks import OptionError
from vllm_logits.head.fetch import ROUNDING
from vllm_logits.logits import Logits
from vllm_logits.plugin.admit import SpecMaker, with_spec
from vllm_logits.request.options import LogitsParams, View
from vllm_logits.request.settings import Settings

_PROMPT_TOKENS, _GENERATED_TOKENS, _TOP = 12, 3, 5


def request(config: Any) -> tuple[Any, Any] | None:
    """The prompt and the params. None if this engine has no values to compare."""
    from vllm import SamplingParams
    from vllm.inputs import tokens_input

    model, settings = config.model_config, Settings.of(config)
    length = max(1, min(_PROMPT_TOKENS, model.max_model_len - _GENERATED_TOKENS))
    ids = [(1000 + 37 * i) % model.get_vocab_size() for i in range(length)]
    top = min(_TOP, model.get_vocab_size(), settings.ids_per_row)
    # These rows stay in the process, so allowed_views only spares a kernel that is not compiled.
    view = View(dense=True, top_k=int(top) if "top_k" in settings.allowed_views else None)
    # The counts that vLLM compiles its own kernels for.
    most = _TOP if model.max_logprobs < 0 else model.max_logprobs
    # A logits processor may change what vLLM reports for a generated token.
    has_generated = most >= _TOP and model.logprobs_mode.startswith("raw")
    # With a seed, it draws none from the generator that seeds other requests.
    options: dict[str, Any] = {"seed": 0, "ignore_eos": True, "detokenize": False}
    options |= {"max_tokens": _GENERATED_TOKENS, "logprobs": _TOP if has_generated else None}
    options |= {"top_k": 1} if model.return_sampling_mask else {"temperature": 0}
    maker = SpecMaker(config, settings=Settings())
    for prompt, prompt_logprobs in [(view, min(1, most)), (None, None)][: 1 + has_generated]:
        params = SamplingParams(**options, prompt_logprobs=prompt_logprobs)
        try:
            spec = maker.make(params, length, LogitsParams(prompt=prompt, output=view))
        except OptionError:
            continue
        return tokens_input(ids), with_spec(params, spec)
    return None


def mismatch(output: Any, model_config: Any) -> str | None:
    """What is wrong with the rows of the finished request, in words."""
    [choice], rounding = output.outputs, ROUNDING[model_config.dtype]
    parts = {"output": (choice.logits, choice.token_ids, choice.logprobs or ())}
    if (rows := output.prompt_logits) is not None and len(rows) > 1:
        parts["prompt"] = (rows[:-1], output.prompt_token_ids[1:], output.prompt_logprobs[1:])
    for part, (rows, tokens, logprobs) in parts.items():
        if name := _unlike_dense(rows, tokens):
            return f"the {name} of our {part} rows do not follow from their logits"
        for number, entries in enumerate(logprobs):
            row = rows.dense[number].float()
            error = _error(row, entries, is_shifted=part == "output")
            if not error <= rounding * float(row.nan_to_num(0, 0, 0).abs().max()) + 1e-5:
                return f"our {part} row {number} is {error:.3g} off vLLM's own log-probabilities"
    return None


def _error(row: torch.Tensor, entries: dict[int, Any], is_shifted: bool) -> float:
    """vLLM masks some tokens before it samples, which shifts all of a generated row's values."""
    theirs = torch.tensor([entry.logprob for entry in entries.values()])
    if not len(gaps := (row[list(entries)] - theirs)[theirs.isfinite()]):
        return 0.0
    if is_shifted:
        return float(gaps.max() - gaps.min())
    # With logprobs_mode="raw_logits", its log-probabilities are logits.
    return float(torch.minimum(gaps.abs().max(), (gaps - row.logsumexp(0)).abs().max()))


def _unlike_dense(rows: Logits, tokens: list[int]) -> str | None:
    """The name of an array that the kernels got wrong."""
    assert rows.dense is not None
    dense, ids = rows.dense.float(), torch.tensor(tokens)
    wanted = {"target_ids": ids, "target_logits": dense.gather(1, ids[:, None])[:, 0]}
    wanted["logsumexp"] = dense.logsumexp(1)
    if rows.top_ids is not None:
        wanted["top_logits"] = dense.topk(rows.top_ids.shape[1]).values
    for name, want in wanted.items():
        if not torch.allclose(rows.arrays()[name].to(want), want, 0, 1e-3, equal_nan=True):
            return name
    return None
