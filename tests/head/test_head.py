"""`Head` without an engine."""

import pickle
import types
from pathlib import Path

import pytest
import torch

from vllm_logits import Head, Logits, fingerprint
from vllm_logits.compute import plan

WEIGHT, BIAS = (torch.arange(15.0).view(5, 3) - 7) / 4, torch.arange(5.0)


@pytest.fixture
def head():
    return Head(WEIGHT, BIAS, soft_cap=3.0, scale=0.5)


def states(head, rows=4):
    hidden = torch.randn(rows, 3, generator=torch.Generator().manual_seed(0))
    return Logits(
        start=2, vocab_size=5, head_id=head.id, hidden=hidden, target_ids=torch.ones(rows).long()
    )


def test_bias_then_cap_then_scale(head):
    hidden = torch.ones(2, 1, 3, requires_grad=True)
    want = 0.5 * 3 * torch.tanh((WEIGHT.sum(1) + BIAS) / 3)
    torch.testing.assert_close(head(hidden), want.expand(2, 1, 5))
    head(hidden).sum().backward()
    assert hidden.grad.any()


def test_the_id_depends_on_every_value_and_on_nothing_else(head):
    assert Head(WEIGHT.bfloat16(), BIAS.bfloat16(), 3, 0.5).id == head.id
    others = [
        Head(WEIGHT.flip(0), BIAS.flip(0), 3.0, 0.5),
        Head(WEIGHT.flip(1), BIAS, 3.0, 0.5),
        Head(-WEIGHT, BIAS, 3.0, 0.5),
        Head(WEIGHT, None, 3.0, 0.5),
        Head(WEIGHT, BIAS, None, 0.5),
        Head(WEIGHT, BIAS, 3.0),
    ]
    assert len({each.id for each in (head, *others)}) == 7
    shards = (
        fingerprint.checksum(WEIGHT[:2], BIAS[:2]),
        fingerprint.checksum(WEIGHT[2:], BIAS[2:], 2),
    )
    assert (sum(shards) - fingerprint.checksum(WEIGHT, BIAS)) % 2**64 == 0


def test_another_models_states_are_refused_however_they_travelled(head, tmp_path):
    foreign = states(Head(WEIGHT))
    foreign.save(tmp_path / "rows")
    copies = Logits.load(tmp_path / "rows"), pickle.loads(pickle.dumps(foreign[1:])), foreign[:2]
    for result in (foreign, *copies):
        for given in (result, result.hidden):
            with pytest.raises(ValueError, match="from another model"):
                head(given)
    with pytest.raises(ValueError, match=r"width 4.*width 3"):
        head(torch.zeros(1, 4))
    with pytest.raises(ValueError, match="has no hidden states"):
        head(Logits(vocab_size=5, entropy=torch.ones(1)))


def test_a_view_is_rebuilt_a_chunk_at_a_time(head, monkeypatch):
    result, sizes, call = states(head, 11), [], Head.__call__
    dense = head(result)
    monkeypatch.setattr(plan, "MAX_CHUNK_ROWS", 4)
    monkeypatch.setattr(Head, "__call__", lambda self, h: sizes.append(len(h)) or call(self, h))
    got = head.view(result, top_k=2, max_pool=True)
    assert (sizes, got.start, len(got)) == ([4, 4, 3], 2, 11)
    torch.testing.assert_close(got.top_logits, dense.topk(2).values)
    torch.testing.assert_close(got.pooled, dense.amax(0))
    torch.testing.assert_close(got.target_logits, dense[:, 1])
    assert head.view(result[:0], top_k=2, sample=3, max_pool=True).top_ids.shape == (0, 2)


def test_joined_texts_draw_as_one_long_text_and_keep_their_positions(head):
    joined = Logits.concat([states(head)] * 2)
    got = head.view(joined, sample=50, seed=1)
    long = Logits(start=2, vocab_size=5, hidden=joined.hidden)
    assert torch.equal(got.sample_ids, head.view(long, sample=50, seed=1).sample_ids)
    assert got.positions.tolist() == [2, 3, 4, 5] * 2


def test_a_saved_head_keeps_its_id_in_any_dtype(tmp_path):
    head = Head(WEIGHT / 3, scale=2.0)
    head.to(torch.bfloat16).save(tmp_path / "head")
    loaded = Head.load(tmp_path / "head")
    assert (loaded.id, loaded.bias, loaded.weight.dtype) == (head.id, None, torch.bfloat16)
    torch.testing.assert_close(loaded(states(head)).float(), head(states(head)), rtol=0, atol=0.05)


def test_format_version_1_opens(head):
    stored = Head.load(Path(__file__).parents[1] / "data/head-v1.safetensors")
    assert stored.id == head.id
    assert torch.equal(stored(states(head)), head(states(head)))


def test_a_changed_byte_is_noticed(head, tmp_path):
    head.save(path := tmp_path / "head")
    path.write_bytes(path.read_bytes()[:-2] + b"\x01\x02")
    with pytest.raises(ValueError, match=r"Cannot load .*head: it is damaged"):
        Head.load(path)
    states(head).save(path)
    with pytest.raises(ValueError, match=r"not written by Head\.save"):
        Head.load(path)


def test_a_view_keeps_the_rows_temperature_unless_it_is_given(head):
    (warm := states(head)).temperature = 1.5
    for options, temperature in (({}, 1.5), ({"temperature": 1}, 1)):
        got = head.view(warm, dense=True, **options)
        assert got.temperature == temperature
        torch.testing.assert_close(got.logsumexp, (head(warm) / temperature).logsumexp(1))


class Engine:
    """Stands for an `LLM`. Its head changes just before each question that is in `changes`."""

    def __init__(self, changes, extra=0):
        self.head, self.changes, self.extra, self.asked = Head(WEIGHT), list(changes), extra, []
        self.llm_engine = types.SimpleNamespace(is_sleeping=lambda: False)

    def collective_rpc(self, _, args):
        self.asked.append(question := args[0])
        if self.changes[:1] == [question]:
            self.head, self.changes = Head(self.head.weight * 2), self.changes[1:]
        if question == "rows":
            return [[(0, 5, self.head.weight.numpy().tobytes(), None)]]
        if question == "apply":
            return [(self.head(torch.tensor(args[1])) + self.extra).numpy().tobytes()]
        facts = {"id": self.head.id, "shape": [5, 3], "has_bias": False, "soft_cap": None}
        return [facts | {"scale": 1.0, "dtype": "float32", "head_dtype": "float32"}]


@pytest.mark.parametrize("changes", [["rows"], ["apply"], ["apply", "rows"]], ids="-".join)
def test_a_head_that_changes_while_it_is_read_is_read_again(changes):
    engine = Engine(changes)
    assert torch.equal(Head.from_llm(engine).weight, WEIGHT * 2 ** len(changes))


def test_workers_without_the_plugin_are_told_from_other_failures():
    def failing_at(question, dies=False):
        engine, answer = Engine([]), Engine([]).collective_rpc

        def is_dead():
            raise RuntimeError("The engine is dead.")

        def collective_rpc(method, args):
            if args[0] != question:
                return answer(method, args)
            if dies:
                engine.llm_engine.is_sleeping = is_dead
            raise RuntimeError("Whatever vLLM says.")

        engine.collective_rpc = collective_rpc
        return engine

    with pytest.raises(ValueError, match="workers have not loaded vllm-logits"):
        Head.from_llm(failing_at("describe"))
    with pytest.raises(RuntimeError, match="engine is dead"):
        Head.from_llm(failing_at("describe", dies=True))
    with pytest.raises(RuntimeError, match="Whatever vLLM says"):
        Head.from_llm(failing_at("rows"))


def test_a_head_that_keeps_changing_is_told_from_one_that_cannot_be_reproduced():
    with pytest.raises(ValueError, match="weights changed each of the 3 times"):
        Head.from_llm(Engine(["apply"] * 9))
    with pytest.raises(ValueError, match="cannot be reproduced"):
        Head.from_llm(engine := Engine([], extra=1))
    assert engine.asked.count("rows") == 1
