"""Generated rows wait in the front end, and are then filed for all requests together."""

import itertools

import pytest
from support.engines import asking, generate
from support.models import tokens

from vllm_logits import from_output
from vllm_logits.plugin.frontend import backlog
from vllm_logits.plugin.frontend.row_buffer import RowBuffer
from vllm_logits.plugin.ipc import carrier

TOP = {"output": {"top_k": 3}}


def test_a_request_gets_the_rows_of_many_steps_in_one_copy(llm, oracle, monkeypatch):
    counts, add = [], RowBuffer.add_generated_rows
    monkeypatch.setattr(
        RowBuffer, "add_generated_rows", lambda *args: counts.append(args[-1]) or add(*args)
    )
    outputs = generate(llm, [tokens(1, i) for i in range(8)], asking(TOP, max_tokens=50))
    assert sum(counts) == 8 * 50
    assert len(counts) <= 8 * 8  # Each request's output files those of the others too.
    for output in outputs:
        oracle.check(output, TOP)


@pytest.mark.parametrize("most_bytes", [1, 5000, 2 << 20])
def test_requests_of_many_kinds_that_end_at_different_steps(llm, oracle, monkeypatch, most_bytes):
    monkeypatch.setattr(backlog, "_MOST_BYTES", most_bytes)
    views = [{"top_k": 1}, {"gather": [4, 2]}, {"top_k": 1, "max_pool": True}, {"dense": True}]
    asks = [{"output": view} for view in views * 6]
    # A stop token makes the engine compute a row that no token belongs to.
    stops = {"temperature": 1, "stop_token_ids": list(range(20)), "max_tokens": 40}
    params = [asking(ask, seed=i, **stops) for i, ask in enumerate(asks)]
    outputs = generate(llm, [tokens(1 + i, i) for i in range(len(asks))], params)
    assert len({len(output.outputs[0].token_ids) for output in outputs}) > 5
    for output, ask in zip(outputs, asks, strict=True):
        oracle.check(output, ask)


def test_a_lost_step_is_an_error_and_never_a_shifted_row(llm, oracle, monkeypatch):
    numbers, receive = itertools.count(), carrier._open
    with monkeypatch.context() as patch:
        patch.setattr(carrier, "_open", lambda each: {} if next(numbers) == 2 else receive(each))
        failed, plain = generate(llm, [tokens(5)] * 2, [asking(TOP, max_tokens=9), asking(None)])
    assert plain.outputs[0].finish_reason == "length"
    with pytest.raises(RuntimeError, match="tokens without their output rows"):
        from_output(failed)
    oracle.check(generate(llm, [tokens(5)], asking(TOP))[0], TOP)
