"""`TeacherClient`, beside TRL's own client and in TRL's server trainers."""

import math

import pytest
import torch
from support import distilling
from support.models import VOCAB, tokens

SEQUENCES = [tokens(40), tokens(9), tokens(5), tokens(6), tokens(1), tokens(3)]
LENGTHS = [20, 8, 5, 0, 0, 1]


@pytest.fixture(scope="module")
def ours(server):
    from vllm_logits.integrations.trl import TeacherClient

    return TeacherClient(server.url)


@pytest.fixture(scope="module")
def theirs(stock):
    from trl.generation.vllm_client import VLLMClient

    return VLLMClient(base_url=stock.url)


@pytest.mark.parametrize(("top", "chunk"), [(20, 0), (1, 1), (0, 0)])
def test_at_temperature_1_it_gives_what_trls_client_does(ours, theirs, top, chunk):
    got = ours.get_sequence_logprobs(SEQUENCES, LENGTHS, top, chunk_size=chunk)
    want = theirs.get_sequence_logprobs(SEQUENCES, LENGTHS, top)
    assert got.keys() == want.keys()
    for key, lists in want.items():
        for a, b in zip(got[key], lists, strict=True):
            assert type(a) is list
            torch.testing.assert_close(torch.tensor(a), torch.tensor(b), rtol=0, atol=1e-4)


def test_it_applies_the_temperature_which_stock_ignores(ours, theirs, oracle):
    ids = tokens(12)
    logits = oracle.logits(ids)[3:-1]
    for client, applied in ((ours, 2.0), (theirs, 1.0)):
        result = client.get_sequence_logprobs([ids], [4], 5, temperature=2.0)
        want = (logits / applied).log_softmax(1)
        actual = want.gather(1, torch.tensor(ids[4:])[:, None])
        for key, values in (("logprobs", want.topk(5).values), ("actual_logprobs", actual)):
            torch.testing.assert_close(torch.tensor(result[key][0]), values, rtol=0, atol=1e-4)


def test_it_reads_the_prefix_cache(ours, server):
    ours.get_sequence_logprobs([ids := tokens(70, 3)], [66])
    before = server.metric("vllm:prefix_cache_hits_total")
    ours.get_sequence_logprobs([ids[:66] + tokens(5)], [66])
    assert server.metric("vllm:prefix_cache_hits_total") - before == 64


def test_odd_arguments(ours):
    [[row]] = ours.get_sequence_logprobs([tokens(3)], [2], VOCAB + 2)["logprobs"]
    assert [math.isfinite(value) for value in row] == [True] * VOCAB + [False] * 2
    assert ours.get_sequence_logprobs([], [])["logprobs"] == []
    for arguments, cause in (
        (([tokens(3)], [4]), "prompt_lengths"),
        (([tokens(3)], []), "prompt_lengths"),
        (([tokens(3)], [1], -1), "top_logprobs"),
        (([tokens(3)], [1], 5, 0.0), "temperature"),
        (([tokens(300)], [1]), "256"),
    ):
        with pytest.raises(ValueError, match=cause):
            ours.get_sequence_logprobs(*arguments)


def test_trls_server_trainer_gets_the_exact_loss_from_it(teacher, models, tmp_path):
    """With the whole vocabulary as its top-k."""
    student, settings = models["llama"], {"beta": 0.0, "temperature": 1.5}
    want = distilling.losses(distilling.local(student, models["gemma2"], tmp_path, **settings))
    settings |= {"loss_top_k": VOCAB, "loss_add_tail": False}
    trainer = distilling.on_top_k(student, teacher.url, "key", tmp_path, **settings)
    assert distilling.losses(trainer) == pytest.approx(want, abs=1e-4)
    elsewhere = {"teacher_model_server_url": "http://127.0.0.1:1"}
    with pytest.raises(ValueError, match="the same URL"):
        distilling.on_top_k(student, teacher.url, "key", tmp_path, **elsewhere)
