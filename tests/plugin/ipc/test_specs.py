"""A list of ids that the requests of a call share is checked once, and sent to the engine once."""

import pickle

import pytest
from support.engines import asking, generate
from support.models import tokens
from vllm import SamplingParams

from vllm_logits import View, score
from vllm_logits.plugin.ipc import specs as specs_module
from vllm_logits.request import id_lists
from vllm_logits.request.columns import HeadShape
from vllm_logits.request.spec import STAMP, Part, Spec, ViewSpec

IDS, OTHERS = tokens(5000), tokens(5000, 1)
LIST_BYTES = 4 * len(IDS)


@pytest.fixture
def sent(llm, monkeypatch):
    """Returns a list that gets the number of lists of ids in each message to the engine core."""
    monkeypatch.setattr(specs_module, "_TRUSTED_SECONDS", 60)  # A busy machine may pause a test.
    encoder, counts = llm.llm_engine.engine_core.encoder, []

    def encode(message, encode=encoder.encode):
        frames = encode(message)
        counts.append(sum(map(len, frames)) // LIST_BYTES)
        return frames

    monkeypatch.setattr(encoder, "encode", encode)
    return counts


def run(llm, oracle, asks, **options):
    outputs = generate(llm, [tokens(2)] * len(asks), [asking(x, **options) for x in asks])
    for output, ask in zip(outputs, asks, strict=True):
        oracle.check(output, ask)


def test_one_list_under_different_options(llm, oracle, sent, monkeypatch):
    checks, read = [], id_lists._read_ids
    monkeypatch.setattr(id_lists, "_read_ids", lambda ids: checks.append(1) or read(ids))
    ids = list(IDS)
    asks = [{"prompt": {"gather": ids, "temperature": 1 + i}} for i in range(20)]
    run(llm, oracle, asks, max_tokens=1)
    assert (len(checks), sum(sent)) == (1, 1)
    ids[0] += 1  # A list that was changed in place must be read again.
    run(llm, oracle, asks[:2], max_tokens=1)
    assert (len(checks), sum(sent)) == (2, 2)


def test_equal_lists_and_choices_count_as_one(llm, oracle, sent):
    run(llm, oracle, [{"output": {"gather": list(IDS)}} for _ in range(3)], n=2, temperature=1)
    assert sum(sent) == 1


def test_score_sends_it_once(llm, oracle, sent):
    results = score(llm, [tokens(3)] * 5, gather=IDS)
    assert sum(sent) == 1
    oracle.check_prompt(results[-1], tokens(3), {"gather": IDS})


def test_each_request_gets_its_own_list_whatever_came_before(llm, oracle, sent):
    one, other = {"gather": IDS}, {"gather": OTHERS}
    asks = [{"prompt": one}, {"prompt": {"gather": [1]}}, {"prompt": one}, {"prompt": other}]
    asks += [{"output": other}, {"prompt": one, "output": other}, {"prompt": other, "output": one}]
    run(llm, oracle, asks)
    assert [count for count in sent if count] == [1, 1, 1, 2, 2]


def test_a_core_that_was_replaced_gets_the_list_again(llm, sent, monkeypatch):
    """No core is replaced within a moment, so a pause is taken as the sign."""
    view = View(gather=IDS)
    for pause, total in ((60, 1), (60, 1), (0, 2)):
        monkeypatch.setattr(specs_module, "_TRUSTED_SECONDS", pause)
        generate(llm, [tokens(2)], asking({"prompt": view}))
        assert sum(sent) == total


def test_workers_in_other_processes_get_it_once_in_a_step(llm):
    config, view = llm.llm_engine.model_config, View(gather=IDS)
    head = HeadShape.of(8, config.get_vocab_size(), config.dtype, config.dtype)
    views = [ViewSpec.of(view, range(n), head.vocab_size) for n in range(1, 10)]
    specs = [Spec({"output": Part("output", "output", x, head)}, 1, "python", None) for x in views]
    pickled = pickle.dumps(specs)
    assert len(pickled) // LIST_BYTES == 1
    assert b"vllm_logits" not in pickled  # A worker that lacks the package must not crash on it.
    loaded = [SamplingParams(extra_args={STAMP: each}) for each in pickle.loads(pickled)]
    assert list(map(Spec.read, loaded)) == specs
