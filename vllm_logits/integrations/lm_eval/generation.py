"""Turns a task's `generation_kwargs` into vLLM's sampling options, and tokens into its answer."""

from typing import Any

from lm_eval.models import utils

from vllm_logits.scoring.backend import SAMPLING_OPTIONS

# A server takes only this many stop strings. Any others are applied to the finished answer.
_MOST_STOP_STRINGS = 4


class TaskSampling:
    """A task's way of generating. `options` holds the `sampling` of its `Generation` requests."""

    def __init__(
        self, given: dict[str, Any], tokenizer: Any, max_tokens: int, think_end_token: str | None
    ) -> None:
        given = utils.normalize_gen_kwargs(given, max_tokens)
        rest = {name: value for name, value in given.items() if value is not None}
        until = utils.handle_stop_sequences(rest.pop("until"), tokenizer.eos_token)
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
        if unknown := sorted(rest.keys() - set(SAMPLING_OPTIONS)):
            raise ValueError(
                f"This back end cannot honour {', '.join(unknown)} in generation_kwargs. "
                f"It takes until, max_gen_toks, do_sample, {', '.join(SAMPLING_OPTIONS)}."
            )
        special = _special_tokens(tokenizer)
        stop_ids = [special[stop] for stop in self._until if stop in special]
        # A stop string inside the model's reasoning must not end its answer.
        strings = [] if think_end_token else [stop for stop in self._until if stop not in special]
        self._think_end_id = special.get(think_end_token or "")
        self.options: dict[str, Any] = rest
        self.options |= {"max_tokens": self.max_tokens, "skip_special_tokens": False}
        self.options |= {"stop": strings[:_MOST_STOP_STRINGS], "stop_token_ids": stop_ids}

    def answer(self, ids: list[int]) -> str:
        # Decoding would drop the special token that ends the reasoning, so the cut comes first.
        if self._think_end_id in ids:
            ids = ids[len(ids) - ids[::-1].index(self._think_end_id) :]
        text = self._tokenizer.decode(ids, skip_special_tokens=self._skips_special)
        return utils.postprocess_generated_text(text, self._until, self._think_end_token)


def _special_tokens(tokenizer: Any) -> dict[str, int]:
    """Maps special tokens to their ids. Mistral's tokenizers have no table of added tokens."""
    added = tokenizer.added_tokens_decoder
    if isinstance(added, dict):
        return {token.content: number for number, token in added.items() if token.special}
    ids = list(tokenizer.all_special_ids)
    return dict(zip(tokenizer.convert_ids_to_tokens(ids), ids, strict=True))
