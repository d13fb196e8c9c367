"""The ring through which results leave a GPU."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.devices import LateStream

from vllm_logits.compute.staging import CopyStream, Staging

ON_GPU = bool(torch.cuda.device_count())


def test_bytes_of_any_size_arrive_whole_through_a_small_ring(monkeypatch):
    """As in an engine, another thread waits for each step while the next is being sent."""
    monkeypatch.setattr("vllm_logits.compute.staging._BYTES_FOR_THREADS", 300)
    rng, device = random.Random(0), torch.device("cuda:0" if ON_GPU else "cpu")
    staging = Staging(CopyStream(device) if ON_GPU else LateStream(), 4096)

    def check(mark, step):
        staging.wait_until(mark)
        for source, destination in step:
            assert destination.tobytes() == source.numpy().tobytes()

    with ThreadPoolExecutor(1) as other:
        checks = []
        for _ in range(200):
            sources = [torch.randn(rng.choice([0, 1, 3, 50, 700]), 5)[:, :3] for _ in range(3)]
            step = [(each, np.zeros(each.nbytes, np.uint8)) for each in sources]
            for source, destination in step:
                staging.send(source.to(device), destination)
            checks.append(other.submit(check, staging.sent, step))
    for each in checks:
        each.result()


@pytest.mark.parametrize(("size", "waits"), [(4096, False), (4097, True)])
def test_it_waits_only_when_the_ring_is_full(size, waits):
    staging = Staging(stream := LateStream(), 4096)
    staging.send(torch.ones(size, dtype=torch.uint8), destination := np.zeros(size, np.uint8))
    assert (stream.waits > 0, destination.any()) == (waits, waits)
    staging.wait_until(staging.sent)
    assert destination.all()
