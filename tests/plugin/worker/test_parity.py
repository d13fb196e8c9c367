"""Compares dense logits, and those rebuilt from hidden states, with transformers.

The model families differ in their LM heads and their attention.
"""

import os

import pytest
import torch
from support.engines import ON_FALLBACK, asking, engine, generate, in_own_process
from support.heads import check_rebuilt
from support.models import DISTILGPT2, SMOLLM, tokens
from support.oracle import Oracle

from vllm_logits import Head

DENSE = {"prompt": {"dense": True}, "output": {"dense": True}}
TEXTS = [
    "The capital of France is",
    "A kettle left on a low flame will sing long before it boils, and anyone who has waited "
    "beside one knows that the last minute is the longest.",
]


def check(model, prompts, **options):
    oracle = Oracle(model)
    with engine(model, **options) as llm:
        outputs = generate(llm, prompts, asking(DENSE, max_tokens=6))
        check_rebuilt(llm, oracle, prompts)
    for output in outputs:
        oracle.check(output, DENSE)
    return outputs


@pytest.mark.parametrize("model", [SMOLLM, DISTILGPT2])
@pytest.mark.usefixtures("real_models")
def test_real_models(model):
    check(model, TEXTS, max_num_batched_tokens=32)


@pytest.mark.parametrize(
    "family", ["granite", "cohere", "gemma2", "phi", "falcon", "tied", "llama"]
)
def test_scales_soft_caps_biases_windows_and_alibi(models, family):
    check(models[family], [tokens(length) for length in (1, 17, 70)])


@in_own_process
def test_an_engine_in_this_process(models):
    """The long prompt arrives whole, and its rows stay in the buffer that the worker filled."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    prompts = [tokens(600), tokens(3), tokens(150)]
    check(models["wide"], prompts, max_model_len=700, max_num_batched_tokens=700)


def test_a_bfloat16_engine_returns_its_own_values_bit_for_bit(models):
    """In this mode stock vLLM lists every logit as a Python float."""
    options = {"dtype": "bfloat16", "logprobs_mode": "raw_logits", "max_logprobs": -1}
    with engine(models["granite"], **options) as llm:
        [output] = generate(llm, [tokens(40)], asking(DENSE, logprobs=-1, prompt_logprobs=-1))
        [states] = generate(llm, [tokens(16)], asking({"prompt": {"hidden": True, "dense": True}}))
        head = Head.from_llm(llm)
    choice = output.outputs[0]
    pairs = (
        (output.prompt_logits[:-1], output.prompt_logprobs[1:]),
        (choice.logits, choice.logprobs),
    )
    for rows, stock in pairs:
        assert rows.dense.dtype == torch.bfloat16
        assert rows.dense.tolist() == [[at[i].logprob for i in sorted(at)] for at in stock]
        entries = [at[id_] for at, id_ in zip(stock, rows.target_ids.tolist(), strict=True)]
        assert rows.target_logits.tolist() == [entry.logprob for entry in entries]
    # Another device would add up the products in another order.
    rebuilt = head.to("cpu" if ON_FALLBACK else "cuda")(states.prompt_logits)
    assert torch.equal(rebuilt.cpu(), states.prompt_logits.dense)
