"""Optimisations that avoid a matrix product or a copy change no value."""

import pytest
import torch
from support.engines import asking, engine, generate
from support.models import tokens
from support.oracle import Oracle, check_rows

VIEW = {"dense": True, "top_k": 3, "sample": 5, "seed": 1, "max_pool": True, "hidden": True}


@pytest.mark.parametrize("length", [1, 17, 40])
def test_the_last_row_alone_comes_from_the_samplers_own_product(llm, oracle, length):
    def run(ask):
        llm.reset_prefix_cache()
        llm.collective_rpc("head_rows")
        params = asking(
            ask, max_tokens=1, temperature=0.5, logit_bias={3: 9}, allowed_token_ids=[3]
        )
        return *generate(llm, [tokens(length)], params), llm.collective_rpc("head_rows")

    ask = {"prompt": VIEW | {"start": -1}, "output": {"dense": True}}
    (whole, _), (last, cost), (_, usual) = run({"prompt": VIEW}), run(ask), run(None)
    oracle.check(last, ask)
    assert cost == usual
    assert torch.equal(last.prompt_logits.sample_ids, whole.prompt_logits.sample_ids[-1:])


@pytest.mark.parametrize("copies", [None, 0], ids=["copied", "computed again"])
@pytest.mark.parametrize(("start", "own_rows"), [(-1, 0), (-3, 3)])
@pytest.mark.parametrize("count", [1, 4, 256])
def test_the_head_runs_once_for_all_next_ids(llm, oracle, count, start, own_rows, copies):
    """With 256 ids, the rows of the last position lie in two chunks."""

    def run(asks):
        llm.reset_prefix_cache()
        llm.collective_rpc("head_rows")
        outputs = generate(llm, [tokens(7)] * len(asks), [asking(x, max_tokens=1) for x in asks])
        return outputs, llm.collective_rpc("head_rows")[0]

    next_ids, view = tokens(count, 1), VIEW | {"start": start}
    asks = [{"prompt": view | {"next_ids": next_ids}}, {"prompt": {"start": -1}}]
    [budget] = llm.collective_rpc("limit_copies", args=(copies,))
    try:
        ((output, other), cost), (_, usual) = run(asks), run([None] * 2)
    finally:
        llm.collective_rpc("limit_copies", args=(budget,))
    rows, earlier = output.prompt_logits, -1 - start
    positions = [*range(7 + start, 6), *[6] * count]
    assert rows.positions.tolist() == positions
    check_rows(rows, oracle.logits(tokens(7))[positions], tokens(7)[7 - earlier :] + next_ids, view)
    assert (rows.sample_ids[earlier:] == rows.sample_ids[-1]).all()
    oracle.check(other, asks[1])
    if copies is None:
        assert cost == usual + own_rows + (earlier + count > 256)


def test_a_product_written_straight_into_the_result(models):
    """This shortcut needs an unpadded vocabulary. The LM head has a bias and several tiles."""
    oracle, prompts = Oracle(models["unpadded"]), [tokens(250, seed) for seed in range(5)]
    asks = [{"prompt": {"dense": True}}] * 3
    asks += [{"prompt": {"dense": True, "top_k": 2}}, {"prompt": {"top_k": 2}}]
    with engine(models["unpadded"], max_num_batched_tokens=2048) as llm:
        outputs = generate(llm, prompts, list(map(asking, asks)))
        llm.collective_rpc("tamper_with_head", args=("half precision",))
        changed = generate(llm, prompts, asking(asks[0]))
    for output, ask, rounded in zip(outputs, asks, changed, strict=True):
        oracle.check(output, ask)
        want = oracle.logits(output.prompt_token_ids).half()
        torch.testing.assert_close(rounded.prompt_logits.dense, want, rtol=1e-3, atol=1e-4)
