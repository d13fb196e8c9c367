"""`dump` beside a real server: the same tokens as its routes, and the same store through it."""

import multiprocessing
import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from support.chats import CONVERSATIONS, TEMPLATES
from support.commands import at_commit, fails, forked, kill, succeeds
from support.corpora import ENGINE, KINDS_OF_DUMP, RECORDS, assert_same_records, write_jsonl
from support.proxies import switch
from support.servers import free_port, serve

from vllm_logits import Client, ServerError, View, open_store
from vllm_logits.client import backend, discovery, retries, routes
from vllm_logits.client.backend import ServerBackend
from vllm_logits.dump.progress import Progress
from vllm_logits.scoring import identity
from vllm_logits.scoring.plan import Prefill
from vllm_logits.store import manifest

FORK = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
LONG = ["--max-model-len", "512"]


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    """Its template is not the model's own, and a reply may take 200 kB."""
    (template := tmp_path_factory.mktemp("template") / "t.jinja").write_text(TEMPLATES["reasoning"])
    options = {
        "chat_template": template,
        "trust_request_chat_template": True,
        "tool_call_parser": "hermes",
        "enable_auto_tool_choice": True,
        "max_model_len": 512,
        "additional_config": {"logits": {"max_request_bytes": 200_000}},
    }
    with serve(models["llama"], FORK, **options) as server:
        yield server


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.usefixtures("fake_engine")
def test_the_ids_are_those_of_the_servers_routes(server, chatty, tmp_path, name):
    corpus, kwargs = write_jsonl(tmp_path / "c.jsonl", CONVERSATIONS), {"on": "~"}
    flags = ["--template-kwargs", '{"on": "~"}', "--allow-dropped", *ENGINE, *LONG]
    succeeds(forked("dump", chatty[name], corpus, tmp_path / "s", *flags))
    for record, stored in zip(CONVERSATIONS, open_store(tmp_path / "s"), strict=True):
        body = record | {"chat_template": TEMPLATES[name], "add_generation_prompt": False}
        body["chat_template_kwargs"] = kwargs | record.get("chat_template_kwargs", {})
        assert stored.token_ids.tolist() == server.json("/tokenize", **body)["tokens"]
        reply = server.json(**body, max_tokens=1, return_token_ids=True)
        assert stored.token_ids.tolist() == reply["prompt_token_ids"]


@pytest.mark.parametrize("flags", KINDS_OF_DUMP)
def test_the_servers_template_gives_the_same_store(server, models, chatty, tmp_path, flags):
    corpus = write_jsonl(tmp_path / "c.jsonl", CONVERSATIONS)
    succeeds(forked("dump", chatty["reasoning"], corpus, tmp_path / "a", *flags, *ENGINE, *LONG))
    succeeds(
        forked("dump", models["llama"], corpus, tmp_path / "b", *flags, "--server", server.url)
    )
    assert_same_records(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize("served", [True, False])
def test_a_record_that_the_engine_refuses_is_a_bad_record(server, models, tmp_path, served):
    texts = ["a", "b" * 250, "c", "d" * 250, "e"]
    corpus = write_jsonl(tmp_path / "c.jsonl", [{"text": text} for text in texts])
    command, flags = (
        ["dump", models["llama"], corpus, tmp_path / "s", "--dense"],
        ["--server", server.url],
    )
    before = None
    if not served:
        flags, before = ENGINE, with_little_memory
    fails(forked(*command, *flags, before=before), "c.jsonl, line 2: ")
    assert "Skipped 2 bad" in succeeds(forked(*command, "--on-error=skip", *flags, before=before))
    assert [record.id for record in open_store(tmp_path / "s")] == [0, 2, 4]


def test_a_view_that_the_server_withholds_ends_the_dump_and_rejects_no_record(
    server, address, models, tmp_path, monkeypatch
):
    monkeypatch.setitem(server.http.headers, "X-Forwarded-For", "203.0.113.7")
    corpus = write_jsonl(tmp_path / "c.jsonl", [{"text": "a"}, {"text": "b"}])
    flags = ["--dense", "--on-error=skip", "--server", address.url]
    fails(forked("dump", models["llama"], corpus, tmp_path / "s", *flags), "--api-key")
    assert not (tmp_path / "s" / manifest.REJECTS).exists()


def with_little_memory(is_for_a_moment=False):
    from vllm_logits.request import cost

    cost._ALWAYS_FITS, cost.available_bytes = 0, lambda: 200_000
    if not is_for_a_moment:
        cost.total_bytes = cost.available_bytes


def test_a_record_that_memory_cannot_hold_for_a_moment_is_not_rejected(models, tmp_path):
    corpus = write_jsonl(tmp_path / "c.jsonl", [{"text": "a"}, {"text": "b" * 250}])
    command = [
        "dump",
        models["llama"],
        corpus,
        tmp_path / "s",
        "--dense",
        "--on-error=skip",
        *ENGINE,
    ]
    fails(forked(*command, before=lambda: with_little_memory(True)), "short of memory for")
    assert "2 records" in succeeds(forked(*command))


def test_the_rows_in_flight_are_bounded_in_bytes(server, monkeypatch):
    """Each of these results takes 53 kB."""
    served, sent, send = (
        ServerBackend(Client(server.url, max_prompts_per_request=1)),
        [],
        routes.prefill,
    )
    monkeypatch.setattr(routes, "prefill", lambda to, batch: sent.extend(batch) or send(to, batch))
    monkeypatch.setattr(backend, "_BYTES_IN_FLIGHT", 140_000)
    requests = (Prefill([1, *[i] * 49], View(dense=True), [i]) for i in range(20))
    for done, rows in enumerate(served.prefill(requests)):
        assert rows.target_ids[0] == done
        assert len(sent) - done <= 2


@pytest.fixture
def address(server, monkeypatch):
    """A switch in front of the server, with no pauses between tries. It passes no GET."""
    find = discovery.find
    monkeypatch.setattr(discovery, "find", lambda _, *others: find(server.url, *others))
    monkeypatch.setattr(retries, "_FIRST_DELAY", 0)
    monkeypatch.setattr(retries, "_PAUSE_SECONDS", 0.01)
    with switch(server) as address:
        yield address


class Outage:
    """As a switch's `failures`, it fails `count` requests once a forked dump has begun it."""

    def __init__(self, status, count):
        self.status, self.count, self.begun = status, count, multiprocessing.Event()

    def __bool__(self):
        return self.begun.is_set() and self.count > 0

    def pop(self, _):
        self.count -= 1
        return self.status


def dump_chats(models, folder, url, before=None):
    corpus = write_jsonl(folder / "c.jsonl", CONVERSATIONS)
    flags = ["--top-k=2", "--shard-mib=0.001", "--server", url]
    return forked("dump", models["llama"], corpus, folder / "s", *flags, before=before)


@pytest.mark.parametrize("status", [None, 529])
def test_a_server_that_is_away_or_overloaded_is_awaited(address, models, tmp_path, status):
    address.failures = outage = Outage(status, 300)
    done = dump_chats(models, tmp_path, address.url, at_commit(1, outage.begun.set))
    assert f"{len(CONVERSATIONS)} records" in succeeds(done)
    assert "Trying again, for up to 1200 s." in done.stderr
    assert not outage


@pytest.mark.parametrize("ending", ["Ctrl-C", "deadline"])
def test_the_wait_ends_and_the_dump_resumes(address, models, tmp_path, monkeypatch, ending):
    def say_and_interrupt(progress, line):
        say(progress, line)
        if "Trying again" in line and ending == "Ctrl-C":
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()

    say = Progress.say
    monkeypatch.setattr(Progress, "say", say_and_interrupt)
    address.failures = outage = Outage(503, 10**9)
    monkeypatch.setattr(retries, "PATIENCE_SECONDS", 60 if ending == "Ctrl-C" else 1)
    began = time.monotonic()
    done = dump_chats(models, tmp_path, address.url, at_commit(1, outage.begun.set))
    assert time.monotonic() - began < 60
    assert done.returncode == (130 if ending == "Ctrl-C" else 1), done.stderr
    assert "Trying again" in done.stderr
    address.failures = []
    succeeds(dump_chats(models, tmp_path, address.url))


def test_at_the_start_only_overload_is_awaited(address):
    address.failures = [529] * 40
    ServerBackend(Client(address.url))
    address.failures = [None] * 40
    with pytest.raises(ServerError, match="connection"):
        ServerBackend(Client(address.url))


def test_a_server_that_changes_its_chat_template_is_refused(server, models, tmp_path, monkeypatch):
    tokenize, changed = ServerBackend.tokenize, threading.Event()

    def with_another_template(self, inputs):
        [given] = inputs
        if changed.is_set():
            given = given._replace(options=given.options.replace(chat_template=TEMPLATES["plain"]))
        return tokenize(self, [given])

    monkeypatch.setattr(ServerBackend, "tokenize", with_another_template)
    done = dump_chats(models, tmp_path, server.url, at_commit(1, changed.set))
    fails(done, "Start it with the same chat template")


def test_checksums_count_only_in_the_same_layout():
    older = {"vocab_size": 9, "dtype": "bfloat16", "head_id": "h", "logits": [1.0, 2.0]}
    first = older | {"weights_id": "a", "weights_layout": "one"}
    second = first | {"weights_id": "b"}
    assert identity.difference(first, second) == "its weights_id is b, and was a"
    for earlier, now in (
        (first, first),
        (older, second),
        (older, first | {"weights_id": None, "weights_layout": None}),
        (first, second | {"weights_id": None}),
        (first, second | {"weights_layout": "two"}),
    ):
        assert identity.difference(earlier, now) is None
        assert "logits" in identity.difference(earlier, now | {"logits": [2.0, 1.0]})


@pytest.mark.wide
def test_a_restart_with_slightly_other_layers_is_refused_in_bfloat16(models, tmp_path):
    from vllm_logits.integrations.trl import TeacherClient

    corpus, model = write_jsonl(tmp_path / "c.jsonl", RECORDS), models["llama"]
    weights = shutil.copytree(model, tmp_path / "m") / "model.safetensors"
    tensors = {name: x.clone() for name, x in safetensors.torch.load_file(weights).items()}
    tensors["model.layers.1.mlp.down_proj.weight"] *= 1.02
    safetensors.torch.save_file(tensors, weights)
    options = {"served_model_name": model, "dtype": "bfloat16", "port": free_port()}
    flags = ["--top-k=2", "--shard-mib=0.01", "--server", f"http://127.0.0.1:{options['port']}"]

    def dump(folder, before=None):
        return forked("dump", model, corpus, tmp_path / folder, *flags, before=before)

    def teach():
        return teacher.get_sequence_logprobs([[1, 2, 3]], [1])

    with serve(model, FORK, **options) as first:
        assert dump("s", at_commit(2, kill)).returncode == -signal.SIGKILL
        teacher = TeacherClient(first.url)
        running = ServerBackend(Client(first.url))
    older = manifest.read(shutil.copytree(tmp_path / "s", tmp_path / "older"))
    del older["observed"]["weights_id"], older["observed"]["weights_layout"]
    manifest.write(tmp_path / "older", older)

    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(list, running.prefill([Prefill([1, 2, 3], View(), [0])]))
        with serve(weights.parent, FORK, **options):
            for work in (waiting.result, teach):
                with pytest.raises(identity.ModelChanged, match="its weights_id is"):
                    work()
            fails(dump("s"), "was begun with: its weights_id is")
            # A store with no checksum resumes by its logits, which cannot show so small a change.
            assert "48 records" in succeeds(dump("older"))
            assert manifest.read(tmp_path / "older")["observed"]["weights_id"]
    with serve(model, FORK, **options):
        assert teach()
        assert list(running.prefill([Prefill([1, 2, 3], View(), [0])]))
        assert "48 records" in succeeds(dump("s"))


@pytest.mark.wide
@pytest.mark.parametrize("change", ["weights", "dtype"])
def test_a_server_with_another_model_is_refused(server, models, tmp_path, change):
    corpus, model = write_jsonl(tmp_path / "c.jsonl", RECORDS), models["llama"]

    def dump(folder, url, before=None):
        flags = ["--top-k=2", "--store-dtype=float32", "--shard-mib=0.01", "--server", url]
        return forked("dump", model, corpus, tmp_path / folder, *flags, before=before)

    assert dump("s", server.url, at_commit(2, kill)).returncode == -signal.SIGKILL
    older = manifest.read(shutil.copytree(tmp_path / "s", tmp_path / "v1"))
    del older["observed"]
    manifest.write(tmp_path / "v1", older | {"format_version": 1})

    weights = shutil.copytree(model, tmp_path / "m") / "model.safetensors"
    tensors = safetensors.torch.load_file(weights)
    if change == "weights":  # the head stays the same
        tensors["model.layers.1.mlp.down_proj.weight"] *= 1.1
        safetensors.torch.save_file({k: torch.clone(v) for k, v in tensors.items()}, weights)
    options = {"served_model_name": model, "dtype": "float32" if change == "weights" else "float16"}
    with serve(weights.parent, FORK, **options) as other:
        fails(dump("s", other.url), "does not run the model that this store was begun with")
        if change == "weights":
            fails(dump("v1", other.url), "does not run the model that this store was begun with")
    for folder in ("s", "v1"):
        assert "48 records" in succeeds(dump(folder, server.url))
