"""`TeacherClient`, beside TRL's own client and in TRL's server trainers."""

import math

import pytest
import torch
from plugin.frontend.test_inputs import adapter
from support import distilling
from support.models import VOCAB, tokenizer, tokens
from support.proxies import switch
from support.servers import FORK, NAME, serve

from vllm_logits import Client, ServerError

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
    elsewhere = {"teacher_model_server_url": "http://me:secret@127.0.0.1:1"}
    with pytest.raises(ValueError, match=r"server http://127.0.0.1:1/v1/, .* the same URL"):
        distilling.on_top_k(student, teacher.url, "key", tmp_path, **elsewhere)


def test_a_student_with_another_tokenizer_is_refused(teacher, ours, models, tmp_path):
    (longer := tokenizer()).add_tokens(["new"])
    arguments = models["unpadded"], teacher.url, "key", tmp_path
    for make in (distilling.on_top_k, distilling.on_iw_opd):
        with pytest.raises(ValueError, match="differs from the student's in 1 of its ids"):
            make(*arguments, {"processing_class": longer})
    trainer = distilling.on_top_k(*arguments)
    trainer.processing_class, trainer.teacher_client = longer, ours
    with pytest.raises(ValueError, match="differs from the student's in 1 of its ids"):
        trainer.train()


def test_the_model_can_be_set_and_nothing_else(server, teacher):
    from vllm_logits.integrations.trl import TeacherClient

    with switch(server) as address:
        client = TeacherClient(address.url, model=NAME)
        assert client.model == NAME
        want = client.get_sequence_logprobs([tokens(9)], [4], 0)
        client.model = "missing"
        with pytest.raises(ServerError, match="`missing` does not exist"):
            client.get_sequence_logprobs([tokens(9)], [4], 0)
        client.model = None
        assert client.get_sequence_logprobs([tokens(9)], [4], 0) == want
        # A new name does not excuse a restart with another model.
        address.server, client.model = teacher, NAME
        with pytest.raises(RuntimeError, match="no longer runs the model"):
            client.get_sequence_logprobs([tokens(9)], [4], 0)
    with pytest.raises(AttributeError, match="Setting base_url on a TeacherClient would have no"):
        client.base_url = server.url


def test_a_restart_during_a_change_of_model_is_noticed(server, teacher, monkeypatch):
    from vllm_logits.integrations.trl import TeacherClient

    def restarting(*arguments, **options):
        address.server = teacher
        return with_options(*arguments, **options)

    with switch(server) as address:
        client, with_options = TeacherClient(address.url), Client.with_options
        client.model = NAME
        monkeypatch.setattr(Client, "with_options", restarting)
        with pytest.raises(RuntimeError, match="no longer runs the model"):
            client.get_sequence_logprobs([tokens(9)], [4], 0)


@pytest.mark.wide
def test_it_follows_adapters_that_change_between_steps(models, oracle, tmp_path):
    """As in SDFT and SDPO, each step's adapter is loaded, and an earlier one is unloaded."""
    from vllm_logits.integrations.trl import TeacherClient

    def check(model):
        ids = tokens(12)
        want = model.logits(ids)[3:-1].log_softmax(1).gather(1, torch.tensor(ids[4:])[:, None])
        [got] = client.get_sequence_logprobs([ids], [4])["actual_logprobs"]
        torch.testing.assert_close(torch.tensor(got), want, rtol=0, atol=1e-4)

    env = FORK | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with serve(models["llama"], env, enable_lora=True, max_lora_rank=8) as server:
        client = TeacherClient(server.url)
        for name, target in (("v1", "q_proj"), ("v2", "v_proj"), ("v2", "down_proj")):
            (folder := tmp_path / target).mkdir()
            _, merged = adapter(models["llama"], folder, [target])
            if client.model is not None:
                server.http.post("/v1/unload_lora_adapter", json={"lora_name": client.model})
            body = {"lora_name": name, "lora_path": str(folder)}
            server.http.post("/v1/load_lora_adapter", json=body).raise_for_status()
            client.model = name
            check(merged)
        client.model = None
        check(oracle)
