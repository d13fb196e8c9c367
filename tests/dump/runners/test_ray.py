"""`dump --ray`. The wide tests run two replicas on a real local Ray."""

import contextlib
import functools
import json
import os
import re
import subprocess
import sys

import psutil
import pytest
from support.chats import CONVERSATIONS
from support.commands import PROGRAM, fails, forked, succeeds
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


def printed_by(script, env, folder):
    options = {"env": env, "cwd": folder, "capture_output": True, "text": True, "timeout": 400}
    return succeeds(subprocess.run([sys.executable, "-c", script], **options))


def test_a_replica_must_fit_one_node(monkeypatch):
    from vllm_logits.dump.runners import cluster

    nodes = [{"Alive": alive, "Resources": {"GPU": 8.0}} for alive in (True, True, False)]
    monkeypatch.setattr(cluster.ray, "nodes", lambda: nodes)
    assert [cluster._fit(None, each) for each in (1, 3, 8)] == [16, 4, 2]
    with pytest.raises(ValueError, match="needs 16 GPUs on one node, and its nodes have 8, 8"):
        cluster._fit(None, 16)
    with pytest.raises(ValueError, match="room for 4 replicas, not 5"):
        cluster._fit(5, 3)


@pytest.fixture
def without_ray(monkeypatch, fake_engine):
    """Each pool of actors is replaced by one actor in this process, which gets pickled copies."""
    from ray import cloudpickle

    from vllm_logits.cli import engine
    from vllm_logits.dump.runners import cluster

    def copy(value):
        return cloudpickle.loads(cloudpickle.dumps(value))

    def mapped(jobs, actor, start, count, **resources):
        function = copy(start)()
        return (copy(function(copy(job))) for _, job in jobs)

    monkeypatch.setattr(engine, "start", lambda args: FakeBackend(args.model))
    monkeypatch.setattr(cluster.ray, "init", lambda **_: None)
    monkeypatch.setattr(cluster.ray, "shutdown", lambda: None)
    monkeypatch.setattr(cluster.ray, "cluster_resources", dict)
    monkeypatch.setattr(cluster, "_fit", lambda *_: 1)
    monkeypatch.setattr(cluster, "_PARCEL_ITEMS", 5)
    monkeypatch.setattr(cluster.ray_stream, "mapped", mapped)


def test_what_the_actors_need_survives_pickling(models, corpus, store, tmp_path, without_ray):
    command = "dump", models["llama"], corpus, tmp_path, "--ray", *FLAGS, *ENGINE
    assert "48 records" in succeeds(forked(*command))
    assert_same_records(tmp_path, store)
    sizes = ([x["records"] for x in open_store(s).manifest["shards"]] for s in (tmp_path, store))
    assert next(sizes) == next(sizes)


def test_shards_are_committed_before_the_input_is_read_to_its_end(models, tmp_path, without_ray):
    (corpus := tmp_path / "c.json").write_text(json.dumps(RECORDS)[:-1] + ", {")
    flags = ["--ray", "--top-k=2", "--shard-mib=0.001", *ENGINE]
    fails(forked("dump", models["llama"], corpus, tmp_path / "s", *flags), "c.json")
    assert len(open_store(tmp_path / "s", partial=True)) >= 47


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
def test_the_jobs_of_a_lost_node_do_not_hold_up_the_later_ones(env, tmp_path):
    """Each node has room for one actor, so Ray cannot restart the lost one while jobs remain."""
    script = """
import os, time
import ray
from ray.cluster_utils import Cluster
from vllm_logits.dump.runners.ray_stream import Actor, mapped

def jobs():
    while len(taken) < last:
        taken.append(len(taken))
        yield "a job", taken[-1]

def work(number):
    time.sleep(0.3)
    return number, os.getpid()

cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
ray.init(address=cluster.address)
node, taken, last, got, pids, lag = cluster.add_node(num_cpus=1), [], 1000, [], set(), 0
for number, pid in mapped(jobs(), Actor, lambda: work, 2, num_cpus=1):
    got.append(number)
    pids.add(pid)
    lag = max(lag, len(taken) - len(got))
    if node and len(pids) == 2:
        cluster.remove_node(node, allow_graceful=False)
        node, last = None, len(taken) + 100
ray.shutdown()  # A driver that outlives its cluster exits with an error.
assert node is None and got == taken
print("lag", lag)
"""
    printed = printed_by(script, env, tmp_path)
    assert int(re.search(r"^lag (\d+)", printed, re.MULTILINE)[1]) < 40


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
def test_bad_records_and_a_resumed_run_are_as_without_ray(models, env, tmp_path):
    records = [record | {"id": i, "part": i % 3} for i, record in enumerate(RECORDS * 30)]
    for index in (700, 1100):
        records[index] = {"text": ""}
    records[3]["unread"] = functools.reduce(lambda inner, _: [inner], range(600), 0)
    command = ["dump", models["llama"], write_jsonl(tmp_path / "c.jsonl", records)]
    flags = ["--top-k=2", "--layers=1", "--keep=part", "--shard-mib=2", *ENGINE]

    def on_ray(*more):
        whole = [PROGRAM, *command, tmp_path / "b", "--ray", "--replicas=2", *flags, *more]
        return subprocess.run(whole, env=env, capture_output=True, text=True, timeout=600)

    fails(on_ray(), "line 701: its text is empty")
    assert 600 < len(open_store(tmp_path / "b", partial=True)) <= 700
    assert "Skipped 2 bad records" in succeeds(on_ray("--on-error=skip"))
    succeeds(forked(*command, tmp_path / "a", *flags, "--on-error=skip"))
    assert_same_records(tmp_path / "a", tmp_path / "b")
    assert len({(tmp_path / name / "rejects.jsonl").read_text() for name in "ab"}) == 1


@pytest.mark.wide
def test_every_replica_works_while_the_tokenizers_dataset_runs_too(env, tmp_path):
    """Ray divides a cluster among its datasets. These GPUs are only numbers in its accounts."""
    script = """
import time
import ray
from vllm_logits.dump.runners.ray_stream import Actor, mapped

def work(job):
    began = time.time()
    time.sleep(2)
    return began, time.time()

ray.init(include_dashboard=False, num_gpus=4)
jobs = mapped(((str(n), n) for n in range(60)), Actor, lambda: lambda n: (str(n), n), 1, num_cpus=0)
spans = list(mapped(jobs, Actor, lambda: work, 4, num_cpus=0, num_gpus=1))
print("at once", max(sum(a <= time < b for a, b in spans) for time, _ in spans[:40]))
"""
    env |= {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}
    assert "at once 4" in printed_by(script, env, tmp_path)


@pytest.mark.wide
def test_jobs_are_taken_as_needed_and_may_take_longer_than_ray_waits(env, tmp_path):
    script = """
import itertools, os, time
import ray
from vllm_logits.dump.runners import ray_stream

def jobs():
    for number in itertools.count():
        taken.append(number)
        yield "the same name", number

def square(number):
    time.sleep(8 if number == 0 else 0.3 * (number % 2))
    return number**2

taken = []
ray.init(include_dashboard=False)
results = ray_stream.mapped(jobs(), ray_stream.Actor, lambda: square, 2, num_cpus=0)
print("results", list(itertools.islice(results, 40)), "taken", len(taken))
results.close()
try:
    list(ray_stream.mapped([("poison", 1)], ray_stream.Actor, lambda: os._exit, 1, num_cpus=0))
except Exception as error:
    print(error)
"""
    env |= {"RAY_DATA_EXECUTION_NO_PROGRESS_TIMEOUT_S": "2"}
    printed = printed_by(script, env, tmp_path)
    assert f"results {[number**2 for number in range(40)]}" in printed
    assert "Each actor dies while working on poison" in printed
    assert int(printed.split("taken")[1].split()[0]) < 100
