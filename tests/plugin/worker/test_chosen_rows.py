"""The `spans` option, and `gather` with a list of ids for each row."""

import numpy as np
import pytest
import torch
from support.engines import asking, generate
from support.models import VOCAB, tokens
from support.oracle import assert_same

from vllm_logits import Head, from_output

# Some of these spans cross the ends of prefill chunks, which are at multiples of 16.
SPANS = [[0, 1], [3, 20], [20, 22], [47, 49], [69, 70]]
ROWS = 23


def ids_for(rows):
    return torch.randint(-1, VOCAB, (rows, 3), generator=torch.Generator().manual_seed(rows))


@pytest.mark.parametrize("form", [torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.int])
@pytest.mark.parametrize(
    ("rows", "choice"),
    [(70, {}), (5, {"start": -5}), (1, {"start": -1}), (ROWS, {"spans": SPANS})],
    ids=["all", "start", "last", "spans"],
)
def test_each_row_has_its_own_ids(llm, oracle, form, rows, choice):
    ids = ids_for(rows)
    ids[-1, -1] = -1
    asks = [{"prompt": choice | {"gather": form(ids)}}, {"prompt": {"gather": [7, 8]}}]
    outputs = generate(llm, [tokens(70), tokens(9)], list(map(asking, asks)))
    for output, ask in zip(outputs, asks, strict=True):
        oracle.check(output, ask)
    assert outputs[0].prompt_logits.gathered[-1, -1] == -torch.inf


def test_a_teachers_log_probabilities_at_a_students_ids(llm, oracle):
    ids = ids_for(40).clamp(min=0)
    [output] = generate(llm, [tokens(40)], asking({"prompt": {"gather": ids, "temperature": 2}}))
    want = (oracle.logits(tokens(40)) / 2).log_softmax(1).gather(1, ids)
    torch.testing.assert_close(from_output(output).gathered_logprobs, want, rtol=0, atol=1e-4)


def test_spans_are_those_rows_of_the_whole(llm, oracle):
    view = {"dense": True, "top_k": 2, "sample": 8, "seed": 3, "max_pool": True, "hidden": True}
    ask = {"prompt": view | {"spans": SPANS}}
    [whole], [some] = (generate(llm, [tokens(70)], asking(a)) for a in ({"prompt": view}, ask))
    oracle.check(some, ask)
    positions = some.prompt_logits.positions
    assert positions.tolist() == [0, *range(3, 22), 47, 48, 69]
    assert torch.equal(some.prompt_logits.sample_ids, whole.prompt_logits.sample_ids[positions])


def test_the_head_runs_on_no_other_row(llm):
    def head_rows(ask):
        llm.reset_prefix_cache()
        llm.collective_rpc("head_rows")
        generate(llm, [tokens(70)], asking(ask))
        return llm.collective_rpc("head_rows")[0]

    assert head_rows({"prompt": {"spans": SPANS}}) == head_rows(None) + ROWS


@pytest.mark.parametrize(("spans", "cached"), [([[35, 37], [60, 61]], 32), ([[69, 70]], 64)])
def test_the_prefix_cache_serves_all_before_the_first_span(llm, oracle, spans, cached):
    generate(llm, [tokens(70)], asking(None))
    ask = {"prompt": {"dense": True, "spans": np.array(spans)}}
    [output] = generate(llm, [tokens(70)], asking(ask))
    assert output.num_cached_tokens == cached
    oracle.check(output, ask)


def test_the_head_rebuilds_them_from_all_rows_or_from_those(llm):
    view = {"gather": ids_for(ROWS), "sample": 4, "seed": 1, "max_pool": True}
    direct, all_states, own_states = (
        from_output(generate(llm, [tokens(70)], asking({"prompt": each}))[0])
        for each in (view | {"spans": SPANS}, {"hidden": True}, {"hidden": True, "spans": SPANS})
    )
    head = Head.from_llm(llm)
    assert_same(head.view(all_states, spans=SPANS, **view), direct, atol=1e-4)
    assert_same(head.view(own_states, **view), direct, atol=1e-4)
    with pytest.raises(ValueError, match=r"view\.spans holds \[1, 4\], but the result lacks"):
        head.view(own_states, spans=[[1, 4]])
    with pytest.raises(ValueError, match=r"view\.gather has 23 lists .* returns 70 rows"):
        head.view(all_states, **view)


def test_from_output_finds_each_part_and_names_what_is_missing(llm):
    both = asking({"prompt": {}, "output": {}}, n=2, temperature=1)
    output, plain = generate(llm, [tokens(5)] * 2, [both, asking(None)])
    assert from_output(output, "prompt") is output.prompt_logits
    assert from_output(output, "output", 1) is output.outputs[1].logits
    for arguments, message in (
        ([output], "has prompt and output logits. Choose one with part"),
        ([output, "processed"], "no processed logits. Ask for them"),
        ([output, "output", 2], "no choice 2"),
        ([output, "logits"], "part must be one of prompt"),
        ([[output]], r"must be one RequestOutput"),
        ([plain], "add vllm_logits to VLLM_PLUGINS"),
    ):
        with pytest.raises(ValueError, match=message):
            from_output(*arguments)
