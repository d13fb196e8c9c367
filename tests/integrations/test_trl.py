"""`RemoteDistillationTrainer`, beside TRL's own trainer with the same teacher held locally."""

import json
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import distilling
from support.distilling import batch, check_close, load, loss_and_gradients, losses
from support.models import VOCAB, tokenizer
from support.proxies import switch
from support.servers import FORK, OFFERS_HEAD, serve

from vllm_logits import Client, Head, ServerError
from vllm_logits.client import retries
from vllm_logits.client.backend import ServerBackend


def check_each_beta(student, model, client, folder):
    for beta in (0.0, 0.5, 1.0):
        settings = {"beta": beta, "temperature": 1.7}
        want = loss_and_gradients(distilling.local(student, model, folder, **settings), batch())
        got = loss_and_gradients(distilling.remote(student, client, folder, **settings), batch())
        check_close(got, want)


def test_losses_and_gradients_with_a_soft_cap(teacher, models, tmp_path):
    check_each_beta(models["granite"], models["gemma2"], Client(teacher.url, "key"), tmp_path)


@pytest.mark.wide
@pytest.mark.parametrize("name", ["granite", "cohere", "phi"])
def test_losses_and_gradients_with_a_scale_or_a_bias(models, tmp_path, name):
    with serve(models[name], FORK, **OFFERS_HEAD) as server:
        check_each_beta(models["llama"], models[name], Client(server.url), tmp_path)


def test_training_takes_the_same_steps(teacher, models, tmp_path):
    student, settings = models["llama"], {"temperature": 0.8, "gradient_accumulation_steps": 2}
    want = losses(distilling.local(student, models["gemma2"], tmp_path, **settings))
    trainer = distilling.remote(student, Client(teacher.url, "key"), tmp_path, **settings)
    assert losses(trainer) == pytest.approx(want, abs=1e-4)
    assert len(want) == 2


def test_a_head_with_a_cap_a_scale_and_a_bias_gives_trl_its_logits(
    teacher, models, tmp_path, monkeypatch
):
    """No model that we can serve has all three, so the served head is given the others."""
    client = Client(teacher.url, "key")
    served, inputs = client.head(), batch()
    head = Head(served.weight, torch.linspace(-1, 1, VOCAB), soft_cap=2.0, scale=3.0)
    head.id = served.id
    monkeypatch.setattr(ServerBackend, "head", lambda _: head)
    trainer = distilling.remote(models["llama"], client, tmp_path, beta=0.0)
    inputs = {name: value[:1] for name, value in inputs.items() if name != "tool_mask"}
    prompt, completion = (inputs[f"{x}_ids"][0].tolist() for x in ("prompt", "completion"))
    ours = head(client.score(prompt, completion, hidden=True)[0]).log_softmax(1)
    theirs = trainer.model(torch.tensor([prompt + completion])).logits[0, 39:-1].log_softmax(1)
    want = (ours.exp() * (ours - theirs)).sum(1).mean()
    torch.testing.assert_close(trainer.compute_loss(trainer.model, inputs), want, rtol=0, atol=1e-4)


def test_a_students_padding_is_left_out(teacher, models, tmp_path):
    client, cut = Client(teacher.url, "key"), load(models["unpadded"])
    cut.resize_token_embeddings(VOCAB)
    ours = distilling.remote(models["unpadded"], client, tmp_path, beta=0.5)
    theirs = distilling.local(cut, models["gemma2"], tmp_path, beta=0.5)

    def check(given, counted):
        got, want = loss_and_gradients(ours, given), loss_and_gradients(theirs, counted)
        for name in [name for name in want if got[name].shape != want[name].shape]:
            assert not got[name][VOCAB:].any()
            got[name] = got[name][:VOCAB]
        check_close(got, want)

    check(batch(), batch())
    ours.model.config.unpadded_vocab_size = 600  # TRL 1.21 would read that many rows of each head.
    check(batch(), batch())
    sampled, counted = batch(), batch()
    sampled["completion_ids"][1, 6], counted["tool_mask"][1, 7:] = 600, 0
    with pytest.warns(UserWarning, match="past the teacher's 264"):
        check(sampled, counted)


@pytest.mark.wide
def test_a_teachers_padding_is_left_out(models, tmp_path):
    cut = load(models["unpadded"])
    cut.resize_token_embeddings(VOCAB)
    with serve(models["unpadded"], FORK, **OFFERS_HEAD) as server:
        check_each_beta(models["llama"], cut, Client(server.url), tmp_path)


def test_what_cannot_work_is_refused_before_the_first_step(teacher, server, models, tmp_path):
    student, client = models["llama"], Client(teacher.url, "key")
    longer, renamed, padded = tokenizer(), tokenizer(), tokenizer()
    longer.add_tokens(["\x1b[2J"])
    vocabulary = renamed.get_vocab()
    renamed.get_vocab = lambda: vocabulary | {"a": vocabulary["b"], "b": vocabulary["a"]}
    for given, changed, settings, cause in (
        (Client(server.url), {}, {}, "serve_head"),
        (teacher.url, {}, {}, "vllm_logits.Client"),
        (client, {"teacher_model": student}, {}, "teacher_model is for a local"),
        (client, {}, {"teacher_model_revision": "v1"}, "teacher_model_revision"),
        (client, {"processing_class": longer}, {}, r"264 is unused there, and '\\x1b"),
        (client, {"processing_class": renamed}, {}, "in 2 of its ids: 64 is 'a' there, and 'b'"),
    ):
        with pytest.raises((ValueError, ServerError), match=cause):
            distilling.remote(student, given, tmp_path, changed, **settings)
    sharded = types.SimpleNamespace(deepspeed_plugin=types.SimpleNamespace(zero_stage=3))
    with pytest.raises(ValueError, match="Use stage 2"):
        distilling.remote(student, client, tmp_path, {"args": sharded})
    padded.add_special_tokens({"pad_token": "<pad>"})
    trainer = distilling.remote(models["unpadded"], client, tmp_path, {"processing_class": padded})
    # TRL 1.20 finds the pixels in the batch, and 1.21 has its processor make them from the images.
    pixels = {"pixel_values": torch.zeros(4, 3, 2, 2)}
    trainer._get_image_inputs = lambda *_: pixels
    with pytest.raises(ValueError, match="would not see the images"):
        trainer.compute_loss(trainer.model, batch() | pixels | {"images": [["a picture"]] * 4})


def test_a_server_that_is_away_is_awaited_and_another_model_is_an_error(
    teacher, server, models, tmp_path, monkeypatch
):
    monkeypatch.setattr(retries, "_PAUSE_SECONDS", 0)
    with switch(teacher) as address:
        trainer = distilling.remote(models["llama"], Client(address.url, max_retries=0), tmp_path)
        inputs = {name: value[:1] for name, value in batch().items()}
        want = loss_and_gradients(trainer, inputs)
        address.failures = [500, *[None] * 6, 502, 503, 504, *[529, 429] * 4]
        check_close(loss_and_gradients(trainer, inputs), want)
        address.failures = [500] * 5
        with pytest.raises(ServerError, match="500"):
            loss_and_gradients(trainer, inputs)
        address.server, address.failures = server, [None]
        with pytest.raises(RuntimeError, match="no longer runs the model"):
            loss_and_gradients(trainer, inputs)
        monkeypatch.setattr(retries, "PATIENCE_SECONDS", -1)
        address.failures = [None]
        with pytest.raises(ServerError, match="connection"):
            loss_and_gradients(trainer, inputs)


@pytest.mark.wide
def test_a_real_restart_is_survived_but_not_with_other_layers(models, tmp_path):
    changed = load(models["llama"])
    changed.model.layers[0].mlp.up_proj.weight.data.mul_(1.5)  # the head stays the same
    for part in (changed, tokenizer()):
        part.save_pretrained(tmp_path / "changed")
    with serve(models["llama"], FORK, **OFFERS_HEAD) as first:
        trainer = distilling.remote(models["granite"], Client(first.url), tmp_path)
        want = loss_and_gradients(trainer, batch())
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(loss_and_gradients, trainer, batch())
        with serve(models["llama"], FORK, **OFFERS_HEAD, port=first.port):
            check_close(waiting.result(), want)
    with (
        serve(str(tmp_path / "changed"), FORK, **OFFERS_HEAD, port=first.port),
        pytest.raises(RuntimeError, match="its weights_id is"),
    ):
        loss_and_gradients(trainer, batch())


@pytest.mark.wide
def test_two_training_processes(teacher, models, tmp_path):
    (script := tmp_path / "train.py").write_text(f"""
import json, torch
from support.distilling import local, losses, remote
from vllm_logits import Client
results = []
for make, teacher in (local, {models["gemma2"]!r}), (remote, Client({teacher.url!r}, "key")):
    trainer = make({models["llama"]!r}, teacher, "out", per_device_train_batch_size=1)
    results.append(losses(trainer))
if trainer.accelerator.is_main_process:
    json.dump([trainer.accelerator.num_processes, *results], open("losses.json", "w"))
""")
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    subprocess.run([sys.executable, *launch, script], cwd=tmp_path, check=True, timeout=400)
    processes, want, got = json.loads((tmp_path / "losses.json").read_text())
    assert (processes, len(want)) == (2, 2)
    assert got == pytest.approx(want, abs=1e-4)
