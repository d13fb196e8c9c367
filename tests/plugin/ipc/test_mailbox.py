"""Large packets reach the front end as memfd files, or else through vLLM's socket."""

import errno
import gc
import multiprocessing
import os
import resource
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from support.engines import asking, engine, generate, in_own_process
from support.models import tokens
from support.oracle import TOLERANCE, Oracle
from support.probes import status_bytes

from vllm_logits.plugin.ipc import mailbox

DENSE = {"prompt": {"dense": True}, "output": {"dense": True}}
OTHER = {"prompt": {"dense": True, "top_k": 2}}


def mapped_files():
    gc.collect()
    return Path("/proc/self/maps").read_text().count("memfd:vllm-logits")


@pytest.fixture(scope="module")
def started(models):
    """An engine whose forked core runs out of memory when it copies a packet of 300 rows."""
    fill = mailbox._fill

    def failing(file, buffer, consume):
        fill(file, buffer, consume)
        if len(buffer) // (4 * 50_000) == 300:
            raise OSError(errno.ENOSPC, "simulated")

    mailbox._fill = failing
    with engine(models["wide"], max_model_len=900, max_num_batched_tokens=512) as llm:
        mailbox._fill = fill
        yield llm


@pytest.fixture(params=["computed into the file", "copied"])
def wide(started, request):
    """Runs a small request first, since vLLM holds its last outputs and so their files."""
    started.collective_rpc("act_as_if_in_engine_core", args=(request.param != "copied",))
    generate(started, [tokens(5)], asking(OTHER))
    assert mapped_files() == 0
    return started


@pytest.fixture(scope="module")
def check(models):
    """Returns a quick check of the rows. The oracle's full check would take seconds."""
    oracle = Oracle(models["wide"])

    def check(output):
        rows, expected = output.prompt_logits, oracle.logits(output.prompt_token_ids)
        assert (rows.dense - expected).abs().max() <= TOLERANCE * expected.abs().max()
        assert torch.allclose(rows.logsumexp, rows.dense.logsumexp(1))
        assert rows.target_ids[:-1].tolist() == output.prompt_token_ids[1:]

    return check


def test_whole_prompts_stay_in_the_file_which_goes_with_them(wide, check):
    descriptors = psutil.Process().num_fds()
    outputs = generate(wide, [tokens(200), tokens(230)], asking(DENSE, n=2, temperature=1))
    assert mapped_files() > 0
    assert psutil.Process().num_fds() <= descriptors
    check(outputs[0])
    check(outputs[1])
    del outputs
    generate(wide, [tokens(5)], asking(OTHER))
    assert mapped_files() == 0


def test_a_chunked_prompt_is_put_together_from_its_files(wide, check, monkeypatch):
    file_ids, receive = [], mailbox.Mailbox.receive
    monkeypatch.setattr(
        mailbox.Mailbox, "receive", lambda m, t: file_ids.append(t) or receive(m, t)
    )
    [output] = generate(wide, [tokens(700)], asking(DENSE))
    assert len(file_ids) == 2
    check(output)


def test_a_result_is_private_memory(wide):
    dense = generate(wide, [tokens(200)], asking(DENSE))[0].prompt_logits.dense
    assert mapped_files() == 1
    before = dense.clone()
    child = multiprocessing.get_context("fork").Process(target=dense.zero_)
    child.start()
    child.join()
    assert child.exitcode == 0
    assert torch.equal(dense, before)
    assert torch.equal(dense.neg_(), -before)


def test_a_front_out_of_reach_gets_its_rows_by_the_socket(wide, check, monkeypatch):
    box = mailbox.local()
    monkeypatch.setattr(box, "address", "vllm-logits-on-another-host")
    [output] = generate(wide, [tokens(200)], asking(DENSE))
    assert mapped_files() == 0
    check(output)


def test_a_front_out_of_descriptors_fails_only_the_requests_concerned(wide, check):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    receive = (box := mailbox.local()).receive

    def starved(file_id):
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            return receive(file_id)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    box.receive = starved
    failed, fine = generate(wide, [tokens(200), tokens(9)], [asking(DENSE), asking(OTHER)])
    del box.receive
    assert failed.outputs[0].finish_reason == "error"
    assert "ulimit -n" in failed.outputs[0].stop_reason
    check(fine)
    check(generate(wide, [tokens(200)], asking(DENSE))[0])
    assert not box._pending


@pytest.mark.parametrize("wide", ["computed into the file"], indirect=True)
def test_rows_that_are_computed_into_the_file_are_never_copied(wide, check):
    check(generate(wide, [tokens(300)], asking(DENSE))[0])  # A copy of this size would fail.
    generate(wide, [tokens(5)], asking(OTHER))
    for core in psutil.Process().children():
        assert "memfd:vllm-logits" not in Path(f"/proc/{core.pid}/maps").read_text()


@pytest.mark.parametrize("wide", ["copied"], indirect=True)
def test_a_core_out_of_memory_fails_only_the_requests_concerned(wide, check):
    failed, fine = generate(wide, [tokens(300), tokens(9)], [asking(DENSE), asking(OTHER)])
    assert failed.outputs[0].finish_reason == "error"
    assert "no memory to pass its rows on" in failed.outputs[0].stop_reason
    check(fine)
    check(generate(wide, [tokens(200)], asking(DENSE))[0])
    assert not [
        file
        for file in Path("/proc/self/fd").iterdir()
        if "memfd:vllm-logits" in str(file.resolve())
    ]


@in_own_process
def test_posting_holds_no_byte_twice_and_tickets_come_in_any_order():
    box, random = mailbox.Mailbox(), np.random.default_rng(0)
    sent = [random.integers(256, size=size, dtype=np.uint8) for size in (1, 99, (40 << 20) + 3)]
    assert mailbox.send(box.address, sent[0], consume=True) is None  # It is the same process.
    os.getpid = lambda: 0
    copies = [each.copy() for each in sent]
    before = status_bytes("RssAnon")
    file_ids = [mailbox.send(box.address, each, consume=True) for each in copies]
    assert before - status_bytes("RssAnon") > 35 << 20
    for file_id, expected in zip(file_ids[::-1], sent[::-1], strict=True):
        assert np.array_equal(box.receive(file_id), expected)
