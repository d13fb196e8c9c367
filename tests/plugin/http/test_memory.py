"""The server holds no more than its in-flight metric says, and frees it when readers leave."""

import concurrent.futures
import contextlib
import select
from pathlib import Path

import pytest
from support.models import tokens
from support.servers import FORK, serve, unread, wait_until

DENSE = {"prompt": {"dense": True}}


@pytest.fixture(scope="module")
def wide(models):
    """A server whose steps hold several prompts, and whose results come in shared memory."""
    # glibc cannot return the free memory at the top of other threads' arenas.
    env = FORK | {"MALLOC_ARENA_MAX": "1"}
    with serve(models["wide"], env, max_num_batched_tokens=2048) as server:
        server.post(prompt=tokens(200), max_tokens=1, logits=DENSE | {"encoding": "binary"})
        yield server


def mapped_bytes(server):
    lines = Path(f"/proc/{server.pid}/maps").read_text().splitlines()
    ranges = (line.split()[0].split("-") for line in lines if "memfd:vllm-logits" in line)
    return sum(int(stop, 16) - int(first, 16) for first, stop in ranges)


def test_slow_readers_hold_none_of_their_neighbours_rows(wide):
    def body(length, seed):
        ask = DENSE | {"encoding": "binary"}
        return {"prompt": tokens(length, seed), "max_tokens": 1, "logits": ask}

    with contextlib.ExitStack() as readers, concurrent.futures.ThreadPoolExecutor(3) as others:
        for round_ in range(3):
            done = [others.submit(wide.post, **body(250, 3 * round_ + i)) for i in range(3)]
            wait_until(
                lambda n=round_: wide.metric("vllm_logits_inflight") > (n + 1) * 12e6, "sent"
            )
            slow = readers.enter_context(unread(wide, body(58, round_)))
            select.select([slow], [], [], 60)
            assert all(each.result().is_success for each in done)
        wait_until(lambda: wide.metric("vllm_logits_inflight") < 35e6, "the others are out")
        assert mapped_bytes(wide) <= wide.metric("vllm_logits_inflight")
    wait_until(wide.is_idle, "the readers are gone")


@pytest.mark.parametrize("stream", [True, False])
def test_readers_that_hang_up_leave_nothing_in_an_idle_server(wide, stream):
    before = wide.memory()
    with contextlib.ExitStack() as readers:
        for seed in range(6):
            body = {"prompt": tokens(250, seed), "max_tokens": 1, "stream": stream, "logits": DENSE}
            connection = readers.enter_context(unread(wide, body))
        connection.recv(1)
        wait_until(lambda: wide.memory() > before + 200e6, "the rows have come")
    wait_until(wide.is_idle, "the readers are gone")
    wait_until(lambda: not mapped_bytes(wide), "no file is mapped", 5)
    # vLLM keeps the engine core's last message alive until the next one.
    wide.post(prompt="Hi", max_tokens=1)
    wait_until(lambda: wide.memory() < before + 25e6, "the memory is back", 5)
