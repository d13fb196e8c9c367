"""Prompt rows, on a real engine, against transformers."""

import io
import pickle

import pytest
import torch
from support.engines import asking, engine, generate
from support.models import VOCAB, tokens
from support.oracle import assert_same

from vllm_logits import LogitsParams, View

DENSE = {"prompt": {"dense": True}}
EVERYTHING = {"dense": True, "top_k": 7, "gather": [5, 263, 0, 5]}


def test_uneven_prompts_each_get_their_own_rows_through_chunked_prefill(llm, oracle):
    ask = {"prompt": EVERYTHING}
    prompts = [tokens(length) for length in (1, 2, 17, 40)]
    for output, prompt in zip(generate(llm, prompts, asking(ask)), prompts, strict=True):
        assert len(output.prompt_logits) == len(prompt)
        oracle.check(output, ask)


def test_a_last_chunk_of_one_token_is_written(llm, oracle):
    [output] = generate(llm, [tokens(33)], asking(DENSE))
    oracle.check(output, DENSE)


def test_a_cached_prompt_still_gets_all_its_rows(llm, oracle):
    long, short = tokens(70), tokens(9)
    first = generate(llm, [long, long, short], asking(DENSE))
    [plain] = generate(llm, [long], asking(None))
    assert plain.num_cached_tokens == 64
    second = generate(llm, [short, long, long], asking(DENSE))
    for output in first + second:
        oracle.check(output, DENSE)
    assert_same(first[0].prompt_logits, second[2].prompt_logits, atol=1e-4)


@pytest.mark.parametrize(("start", "cached"), [(64, 64), (40, 32), (-1, 64), (-7, 48), (-99, 0)])
def test_start_lets_the_prefix_cache_serve_the_rows_before_it(llm, oracle, start, cached):
    generate(llm, [tokens(70)], asking(None))
    ask = {"prompt": {"dense": True, "start": start}}
    [output] = generate(llm, [tokens(70)], asking(ask))
    assert output.num_cached_tokens == cached
    oracle.check(output, ask)


def test_asking_for_output_alone_leaves_the_prefix_cache_on(llm, oracle):
    generate(llm, [tokens(70)], asking(None))
    [output] = generate(llm, [tokens(70)], asking({"output": {}}))
    assert output.num_cached_tokens == 64
    oracle.check(output, {"output": {}})


def test_working_memory_does_not_grow_with_the_prompt(models):
    ask = {"prompt": {"top_k": 8}}
    with engine(models["wide"], max_model_len=4200, max_num_batched_tokens=4200) as llm:

        def peak_after(length, ask):
            [output] = generate(llm, [tokens(length)], asking(ask, max_tokens=1))
            assert ask is None or output.prompt_logits.top_ids.shape == (length, 8)
            return llm.collective_rpc("peak_memory")[0]

        # The peak is reset only once, since the worker keeps a chunk's buffer between requests.
        llm.collective_rpc("reset_peak_memory")
        prefill, short, long = peak_after(4096, None), peak_after(512, ask), peak_after(4096, ask)
    dense = 4096 * 50_000 * 4
    assert short > dense / 100  # The measurement includes a chunk's buffer.
    assert long <= 1.1 * short + prefill < dense / 2


def test_temperature_changes_the_statistics_and_not_the_logits(llm, oracle):
    asks = [{"prompt": EVERYTHING | {"temperature": t}} for t in (1, 2)]
    cool, warm = (generate(llm, [tokens(20)], asking(ask))[0] for ask in asks)
    oracle.check(cool, asks[0])
    oracle.check(warm, asks[1])
    for name in ("dense", "top_ids", "top_logits", "gathered", "target_ranks"):
        assert torch.equal(getattr(cool.prompt_logits, name), getattr(warm.prompt_logits, name))
    assert (warm.prompt_logits.entropy > cool.prompt_logits.entropy).all()
    assert (warm.prompt_logits.logsumexp != cool.prompt_logits.logsumexp).all()


def test_vocabulary_padding_is_removed(llm, oracle):
    assert VOCAB % 64
    ask = {"prompt": {"dense": True, "top_k": VOCAB}}
    [output] = generate(llm, [tokens(3)], asking(ask))
    assert output.prompt_logits.dense.shape == (3, VOCAB)
    oracle.check(output, ask)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_dtype_rounds_the_values_and_not_the_statistics(llm, dtype):
    exact, rounded = (
        generate(llm, [tokens(20)], asking({"prompt": EVERYTHING | extra}))[0].prompt_logits
        for extra in ({}, {"dtype": dtype})
    )
    for name in ("dense", "top_logits", "gathered"):
        setattr(exact, name, getattr(exact, name).to(getattr(torch, dtype)))
    assert_same(rounded, exact)


def test_the_typed_form_is_accepted_and_the_callers_params_are_left_alone(llm, oracle):
    typed = LogitsParams(prompt=View(gather=torch.tensor([3, 1]), start=-2), output=View())
    params = asking(typed, skip_clone=True)
    for output in generate(llm, [tokens(5), tokens(9)], params):
        oracle.check(output, {"prompt": {"gather": [3, 1], "start": -2}, "output": {}})
    assert params.extra_args == {"logits": typed}


def test_chat(llm, oracle):
    ask = {"prompt": {"top_k": 3}, "output": {"dense": True}}
    [output] = llm.chat([{"role": "user", "content": "Hello"}], asking(ask), use_tqdm=False)
    assert len(output.prompt_logits) == 7
    oracle.check(output, ask)


def test_results_are_ordinary_tensors(llm):
    [output] = generate(llm, [tokens(20)], asking({"prompt": EVERYTHING}))
    result = output.prompt_logits
    weight = torch.ones(VOCAB, requires_grad=True)
    (result.dense * weight).sum().backward()
    torch.testing.assert_close(weight.grad, result.dense.sum(0))
    assert all(array.is_contiguous() and array.is_cpu for array in result.arrays().values())
    torch.save(result.arrays(), io.BytesIO())
    assert_same(pickle.loads(pickle.dumps(output)).prompt_logits, result)
