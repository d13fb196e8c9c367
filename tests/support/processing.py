"""A reference for processed logits, built from transformers' logits processors where they exist."""

import math

import regex
import torch
import transformers as hf

from support.models import EOS, VOCAB, tokenizer
from support.oracle import check_rows

_WORDS = tokenizer()
_TEXTS = [_WORDS.decode([token_id]) for token_id in range(VOCAB)]


def grammar_allows(pattern, generated):
    text = "".join(_TEXTS[token_id] for token_id in generated)
    allowed = [bool(regex.fullmatch(pattern, text + piece, partial=True)) for piece in _TEXTS]
    allowed[EOS] = bool(regex.fullmatch(pattern, text))
    return torch.tensor(allowed)


def processed_row(raw, prompt, generated, params, pattern=None):
    ids, row = torch.tensor([[*prompt, *generated]]), raw.float()[None].clone()
    if pattern:
        row[0, ~grammar_allows(pattern, generated)] = -math.inf
    if params.allowed_token_ids:
        others = sorted(set(range(VOCAB)) - set(params.allowed_token_ids))
        row = hf.SuppressTokensLogitsProcessor(others)(ids, row)
    if params.logit_bias:
        bias = {(token_id,): float(value) for token_id, value in params.logit_bias.items()}
        row = hf.SequenceBiasLogitsProcessor(bias)(ids, row)
    if params.min_tokens:
        row = hf.MinNewTokensLengthLogitsProcessor(len(prompt), params.min_tokens, EOS)(ids, row)
    row = hf.RepetitionPenaltyLogitsProcessor(float(params.repetition_penalty))(ids, row)
    counts = torch.bincount(ids[0, len(prompt) :], minlength=VOCAB)
    row = row - params.frequency_penalty * counts - params.presence_penalty * (counts > 0)
    if params.bad_words:  # vLLM matches a bad word against generated tokens, not the prompt.
        words = [_WORDS.encode(word) for word in params.bad_words]
        history = torch.tensor([[EOS] * 8 + generated])
        row = hf.NoBadWordsLogitsProcessor(words)(history, row)
    row = row + (params.extra_args or {}).get("ramp", 0) * torch.arange(VOCAB)
    if params.temperature:
        row = hf.TemperatureLogitsWarper(float(params.temperature))(ids, row)
        if params.min_p:
            row = hf.MinPLogitsWarper(params.min_p)(ids, row)
        if params.top_k > 0:
            row = hf.TopKLogitsWarper(params.top_k)(ids, row)
        if params.top_p < 1:
            row = hf.TopPLogitsWarper(params.top_p)(ids, row)
    return row[0]


def check_processed(output, params, pattern=None):
    """Checks each choice's `processed` rows against its own dense `output` rows."""
    view = params.extra_args["logits"]["processed"]
    for choice in output.outputs:
        tokens, want = list(choice.token_ids), torch.empty(len(choice.token_ids), VOCAB)
        for j, raw in enumerate(choice.logits.dense):
            want[j] = processed_row(raw, output.prompt_token_ids, tokens[:j], params, pattern)
        check_rows(choice.processed_logits, want, tokens, view)
        assert choice.processed_logits.target_logits.isfinite().all()
        assert choice.processed_logits.entropy.isfinite().all()
