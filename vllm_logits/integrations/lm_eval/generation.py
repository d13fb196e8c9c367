"""Turns a task's `generation_kwargs` into vLLM's sampling options, and tokens into its answer."""

from typing import Any

from lm_eval.models.utils import (
    handle_stop_sequences,
    normalize_gen_kwargs,
    postprocess_generated_text,
)

_SAMPLING = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "min_tokens",
    "seed",
)
_MOST_STOP_STRINGS = 4  # that a server takes. The others cut the text afterwards.


class Generation:
    """`options` are the same for `SamplingParams` and for `/v1/completions`."""

    def __init__(
        self, given: dict[str, Any], tokenizer: Any, max_tokens: int, think_end_token: str | None
    ) -> None:
        rest = {k: v for k, v in normalize_gen_kwargs(given, max_tokens).items() if v is not None}
        until = handle_stop_sequences(rest.pop("until"), tokenizer.eos_token)
        self._until = [stop for stop in until if stop]
        self._tokenizer, self._think_end_token = tokenizer, think_end_token
        self._skips_special = rest.pop("skip_special_tokens", True)
        self.max_tokens: int = rest.pop("max_gen_toks")
        if not rest.pop("do_sample"):
            rest["temperature"] = 0.0
        if "min_new_tokens" in rest:
            rest["min_tokens"] = rest.pop("min_new_tokens")
        if rest.get("num_beams") == 1:
            del rest["num_beams"]
        if unknown := sorted(rest.keys() - set(_SAMPLING)):
            raise ValueError(
                f"This back end cannot honour {', '.join(unknown)} in generation_kwargs. "
                f"It takes until, max_gen_toks, do_sample, {', '.join(_SAMPLING)}."
            )
        special = _special_tokens(tokenizer)
        stop_ids = [special[stop] for stop in self._until if stop in special]
        # A model that thinks first may write a stop string as it does.
        strings = [] if think_end_token else [stop for stop in self._until if stop not in special]
        self._think_end_id = special.get(think_end_token or "")
        self.options: dict[str, Any] = rest
        self.options |= {"max_tokens": self.max_tokens, "skip_special_tokens": False}
        self.options |= {"stop": strings[:_MOST_STOP_STRINGS], "stop_token_ids": stop_ids}

    def answer(self, ids: list[int]) -> str:
        if self._think_end_id in ids:  # a special token, which the text would lack
            ids = ids[len(ids) - ids[::-1].index(self._think_end_id) :]
        text = self._tokenizer.decode(ids, skip_special_tokens=self._skips_special)
        return postprocess_generated_text(text, self._until, self._think_end_token)


def _special_tokens(tokenizer: Any) -> dict[str, int]:
    """Mistral's own tokenizers have no table of added tokens, and list all their control tokens."""
    added = tokenizer.added_tokens_decoder
    if isinstance(added, dict):
        return {token.content: number for number, token in added.items() if token.special}
    ids = list(tokenizer.all_special_ids)
    return dict(zip(tokenizer.convert_ids_to_tokens(ids), ids, strict=True))
