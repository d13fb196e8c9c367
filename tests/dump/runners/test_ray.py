"""`dump --ray`. The wide tests run two replicas on a real local Ray."""

import contextlib
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from support.chats import CONVERSATIONS
from support.commands import PROGRAM, forked, succeeds
from support.corpora import ENGINE, FLAGS, KINDS_OF_DUMP, RECORDS, assert_same_records, write_jsonl
from support.fake_backend import FakeBackend
from support.servers import wait_until

from vllm_logits import open_store


@pytest.fixture
def env(tmp_path):
    # Without this file, Ray asks the cloud's metadata address where it runs, usage reports or not.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    settings = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # stays on loopback
    # At Ray's usual low priority, replicas take minutes to start beside other tests.
    settings["RAY_worker_niceness"] = "0"
    return os.environ | settings | {"HOME": str(tmp_path), "RAY_ADDRESS": "local"}


def test_a_replica_must_fit_one_node_and_a_block_is_not_tried_for_ever(monkeypatch, tmp_path):
    from vllm_logits.dump.runners import cluster

    nodes = [{"Alive": alive, "Resources": {"GPU": 8.0}} for alive in (True, True, False)]
    monkeypatch.setattr(cluster.ray, "nodes", lambda: nodes)
    assert [cluster._fit(None, each) for each in (1, 3, 8)] == [16, 4, 2]
    with pytest.raises(ValueError, match="needs 16 GPUs on one node, and its nodes have 8, 8"):
        cluster._fit(None, 16)
    with pytest.raises(ValueError, match="room for 4 replicas, not 5"):
        cluster._fit(5, 3)

    (tmp_path / cluster.PLAN).mkdir()
    for _ in range(6):
        cluster.Replica(lambda: None, tmp_path, 1)
    with pytest.raises(RuntimeError, match="Replicas keep dying"):
        cluster.Replica(lambda: None, tmp_path, 1)


def test_what_a_replica_needs_survives_pickling_and_the_plan(
    models, corpus, store, tmp_path, monkeypatch, fake_engine
):
    """Ray Data is replaced by one replica in this process, which takes the blocks in reverse."""
    from ray import cloudpickle

    from vllm_logits.cli import engine
    from vllm_logits.dump.runners import cluster

    def from_items(rows, **_):
        def map_batches(replica, fn_constructor_args, **_):
            call = replica(*cloudpickle.loads(cloudpickle.dumps(fn_constructor_args)))
            done = call({"number": np.array([row["number"] for row in reversed(rows)])})["done"]
            return SimpleNamespace(iter_rows=lambda: ({"done": each} for each in done))

        return SimpleNamespace(context=SimpleNamespace(), map_batches=map_batches)

    monkeypatch.setattr(engine, "start", lambda args: FakeBackend(args.model))
    monkeypatch.setattr(cluster.ray, "init", lambda **_: None)
    monkeypatch.setattr(cluster.ray, "shutdown", lambda: None)
    monkeypatch.setattr(cluster, "_fit", lambda *_: 1)
    monkeypatch.setattr(cluster.ray.data, "from_items", from_items)
    command = "dump", models["llama"], corpus, tmp_path, "--ray", *FLAGS, *ENGINE
    assert "48 records" in succeeds(forked(*command))
    assert_same_records(tmp_path, store)


def replicas_of(process):
    found = []
    for child in psutil.Process(process.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "Replica" in " ".join(child.cmdline()):
                found.append(child)
    return found


@pytest.mark.wide
def test_a_lost_replica_loses_no_record(models, oracle, env, tmp_path):
    records = [record | {"id": i} for i, record in enumerate(RECORDS * 12)]
    corpus, folder = write_jsonl(tmp_path / "c.jsonl", records), tmp_path / "s"
    command = [PROGRAM, "dump", models["llama"], corpus, folder, "--ray", "--replicas=2", *FLAGS]
    with (
        (log := tmp_path / "log").open("w") as file,
        subprocess.Popen([*command, *ENGINE], env=env, stderr=file) as process,
    ):
        try:
            started = lambda: process.poll() is not None or any(folder.glob("000009-*"))  # noqa: E731
            wait_until(started, "some shards are written", 400)
            assert process.poll() is None, log.read_text()
            lost, _ = replicas_of(process)
            lost.kill()
            assert len(open_store(folder, partial=True)) < len(records)
            assert process.wait(400) == 0, log.read_text()
        finally:
            process.terminate()

    stored = open_store(folder)
    stored.verify()
    assert [record.id for record in stored] == list(range(len(records)))
    for record in stored:
        assert record.logits.target_ids[:-1].tolist() == record.token_ids[1:].tolist()
    for record in map(stored.__getitem__, range(0, len(records), 11)):
        view = stored.manifest["settings"]["view"]
        oracle.check_prompt(record.logits, record.token_ids.tolist(), view)
    assert len(list(folder.glob("0*"))) == len(stored.manifest["shards"])


@pytest.mark.wide
@pytest.mark.parametrize("flags", KINDS_OF_DUMP)
def test_replicas_give_the_store_of_one_engine(chatty, env, tmp_path, flags):
    command = ["dump", chatty["reasoning"], write_jsonl(tmp_path / "c.jsonl", CONVERSATIONS)]
    flags = [*flags, "--shard-mib=0.001", *ENGINE, "--max-model-len=512"]
    succeeds(forked(*command, tmp_path / "a", *flags))
    on_ray = [PROGRAM, *command, tmp_path / "b", "--ray", "--replicas=2", *flags]
    succeeds(subprocess.run(on_ray, env=env, capture_output=True, text=True, timeout=600))
    assert len(open_store(tmp_path / "b").manifest["shards"]) > 2
    assert_same_records(tmp_path / "a", tmp_path / "b")


@pytest.mark.wide
def test_a_shard_may_take_longer_than_ray_waits_for_progress(env, tmp_path):
    script = """
import pathlib, time
from vllm_logits.dump.runners import cluster, pipeline
from vllm_logits.dump.blocks import Block

def slowly(examples):
    time.sleep(8)
    return []

blocks, commit = [Block(0, [], [], {}, {})], lambda block, _: print("committed", block.number)
work = pipeline.Work(iter(blocks), lambda _: slowly, pathlib.Path(), commit, None)
cluster.run(work, lambda: None, 1, 0)
"""
    env |= {"RAY_DATA_EXECUTION_NO_PROGRESS_TIMEOUT_S": "2"}
    options = {"env": env, "cwd": tmp_path, "capture_output": True, "text": True, "timeout": 400}
    assert "committed 0" in succeeds(subprocess.run([sys.executable, "-c", script], **options))
