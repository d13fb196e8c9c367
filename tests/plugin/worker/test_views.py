"""The views `max_pool`, `sample` and `hidden`, on a real engine."""

import pytest
import torch
from support.engines import asking, engine, generate
from support.models import VOCAB, tokens
from support.oracle import assert_same

from vllm_logits import Head
from vllm_logits.plugin.ipc import carrier

HIDDEN = {"prompt": {"hidden": True}}


@pytest.fixture(scope="module")
def unchunked(models):
    """An engine without chunked prefill, so that one step fills several chunks of rows."""
    with engine(models["llama"], max_num_batched_tokens=2048) as llm:
        yield llm


@pytest.mark.parametrize("view", [{"max_pool": True}, {"max_pool": True, "start": -3}])
def test_pooling_across_steps_and_across_chunks(llm, unchunked, oracle, view):
    ask = {"prompt": view, "output": {"max_pool": True}}
    prompts = [tokens(length) for length in (1, 200, 150, 250, 240, 230, 2)]
    for each in (llm, unchunked):
        for output in generate(each, prompts, asking(ask)):
            oracle.check(output, ask)


def test_a_pooled_prompt_costs_one_row_of_traffic(unchunked, monkeypatch):
    sizes, receive = [], carrier._open
    monkeypatch.setattr(
        carrier, "_open", lambda each: sizes.append(each.routed_experts.size) or receive(each)
    )
    generate(unchunked, [tokens(200)], asking({"prompt": {"max_pool": True}}))
    statistics = 200 * 24
    assert VOCAB * 4 <= sum(sizes) - statistics < 2 * VOCAB * 4


@pytest.mark.parametrize("temperature", [1, 3])
def test_sample_frequencies_converge_to_the_softmax(llm, oracle, temperature):
    want = (oracle.logits(tokens(3)).double() / temperature).softmax(1)
    errors = []
    for count in (2000, 200_000):
        view = {"sample": count, "seed": 0, "temperature": temperature}
        [output] = generate(llm, [tokens(3)], asking({"prompt": view}))
        counts = torch.stack(
            [ids.bincount(minlength=VOCAB) for ids in output.prompt_logits.sample_ids]
        )
        errors.append((counts / count - want).abs().sum(1).mean())
    assert errors[1] < errors[0] / 7  # 100 times the draws give about a tenth of the error.
    assert ((counts - count * want).abs() < 5 * (count * want).sqrt() + 3).all()


def test_draws_depend_on_the_seed_and_the_position_alone(llm, unchunked):
    def draws(llm, neighbours=(), **options):
        view = {"sample": 16, "seed": 5} | options
        params = asking({"prompt": view, "output": view | {"start": 0}})
        others = [asking({"prompt": {"sample": 16, "seed": 6}}) for _ in neighbours]
        *_, output = generate(llm, [*neighbours, tokens(70)], [*others, params])
        return torch.cat([output.prompt_logits.sample_ids, output.outputs[0].logits.sample_ids])

    alone = draws(llm)
    assert torch.equal(draws(llm, [tokens(5), tokens(30)]), alone)
    assert torch.equal(draws(unchunked, [tokens(230)]), alone)
    assert torch.equal(draws(llm, start=40), alone[40:])
    assert torch.equal(draws(llm, sample=4), alone[:, :4])
    assert (draws(llm, seed=6) != alone).float().mean() > 0.5
    assert not torch.equal(draws(llm, seed=None), draws(llm, seed=None))


def test_each_choice_has_random_numbers_of_its_own_that_the_seed_fixes(llm):
    def draws(n):
        """`top_k=1` gives every choice the same tokens, and so the same rows."""
        params = asking({"output": {"sample": 64, "seed": 5}}, n=n, temperature=1, top_k=1)
        return [
            choice.logits.sample_ids for choice in generate(llm, [tokens(9)], params)[0].outputs
        ]

    three = draws(3)
    torch.testing.assert_close(draws(3), three)
    torch.testing.assert_close(draws(1), three[:1])
    assert all((three[i] != three[i - 1]).float().mean() > 0.5 for i in range(3))


def test_hidden_states_alone_skip_the_head(llm, oracle):
    def head_rows(ask):
        llm.collective_rpc("head_rows")
        [output] = generate(llm, [tokens(12)], asking(ask))
        oracle.check(output, ask or {})
        return llm.collective_rpc("head_rows")[0]

    Head.from_llm(llm)
    assert head_rows(HIDDEN | {"output": {"hidden": True}}) == head_rows(None)
    assert head_rows({"prompt": {"hidden": True, "top_k": 1}}) == head_rows(None) + 12


def test_the_head_rebuilds_any_view_as_the_engine_gives_it(llm):
    view = {"top_k": 4, "gather": [2], "sample": 9, "seed": 3, "max_pool": True, "temperature": 2}
    direct, states = (
        generate(llm, [tokens(40)], asking({"prompt": each | {"start": 5}, "output": each}))[0]
        for each in (view, {"hidden": True})
    )
    head = Head.from_llm(llm)
    assert_same(head.view(states.prompt_logits, **view), direct.prompt_logits, atol=1e-4)
    assert_same(head.view(states.outputs[0].logits, **view), direct.outputs[0].logits, atol=1e-4)


def test_the_head_is_cached_until_the_weights_change(unchunked):
    def states():
        return generate(llm, [tokens(5)], asking({"prompt": {"hidden": True, "dense": True}}))[0]

    llm = unchunked
    try:
        old_head, old = Head.from_llm(llm), states().prompt_logits
        assert Head.from_llm(llm) is old_head
        llm.collective_rpc("load_head", args=(1.5,))
        new, new_head = states().prompt_logits, Head.from_llm(llm)
        torch.testing.assert_close(new_head(new), new.dense)
        torch.testing.assert_close(new.dense, 1.5 * old.dense)
        for head, foreign in ((old_head, new), (new_head, old), (new_head, old.hidden)):
            with pytest.raises(ValueError, match="from another model, or other weights"):
                head(foreign)
    finally:
        llm.collective_rpc("reload_weights")
    assert states().prompt_logits.head_id == Head.from_llm(llm).id == old_head.id


def test_a_head_with_a_norm_inside_is_refused_and_its_logits_still_work(models):
    with engine(models["mimo"]) as llm:
        with pytest.raises(ValueError, match=r"cannot be reproduced.* Ask for dense"):
            Head.from_llm(llm)
        [output] = generate(llm, [tokens(5)], asking({"prompt": {"dense": True}}))
    assert output.prompt_logits.dense.shape == (5, VOCAB)


def test_a_head_that_cannot_be_found_is_never_assumed(models, oracle):
    with engine(models["llama"]) as llm:
        for how, message in (("forbidden token", "reproduced"), ("own product", "read: the model")):
            llm.collective_rpc("tamper_with_head", args=(how,))
            with pytest.raises(ValueError, match=f"head cannot be {message}"):
                Head.from_llm(llm)
        [output] = generate(llm, [tokens(5)], asking(HIDDEN))
    with pytest.raises(ValueError, match="head unknown"):
        Head(oracle.model.lm_head.weight)(output.prompt_logits)
