"""speculators' own loader reads our export, in an environment that has nothing of ours."""

import subprocess

import safetensors.torch
import torch
from support.chats import turn
from support.commands import forked, succeeds
from support.corpora import ENGINE, write_jsonl
from support.docs import ROOT
from support.models import tokenizer
from support.oracle import Oracle

LOAD = """
import sys, safetensors.torch, torch
from speculators.train.data import ArrowDataset, CollateFn
data = ArrowDataset(128, sys.argv[1], on_missing="raise")
batch = CollateFn(128, 128, dtype=data[0]["hidden_states"].dtype)(list(data[i] for i in range(3)))
batch["lengths"] = torch.tensor(data.approx_lengths)
names = "input_ids", "loss_mask", "hidden_states", "verifier_last_hidden_states", "lengths"
safetensors.torch.save_file({name: batch[name] for name in names}, sys.argv[2])
"""


def test_the_loader_gives_transformers_states_and_the_assistants_mask(models, tmp_path):
    model, answers = models["deep_llama"], ["Yes.", "No, never.", "Ask me later."]
    chats = [{"messages": [turn("user", "Well?"), turn("assistant", text)]} for text in answers]
    corpus, store, out = write_jsonl(tmp_path / "in.jsonl", chats), tmp_path / "s", tmp_path / "out"
    succeeds(forked("dump", model, corpus, store, "--layers", "2,6,9,12", *ENGINE))
    succeeds(forked("export", store, out, "--layout", "speculators"))
    command = [ROOT / ".venv/speculators/bin/python", "-c", LOAD, out, tmp_path / "batch"]
    succeeds(subprocess.run(command, capture_output=True, text=True))

    batch = safetensors.torch.load_file(tmp_path / "batch")
    lengths = batch.pop("lengths").tolist()
    pieces = {name: array[0, : sum(lengths)].split(lengths) for name, array in batch.items()}
    for number, answer in enumerate(answers):
        own = {name: split[number] for name, split in pieces.items()}
        assert tokenizer().decode(own["input_ids"][own["loss_mask"] == 1]) == answer
        want = Oracle(model).layers(own["input_ids"].tolist())
        got = own["hidden_states"], own["verifier_last_hidden_states"]
        torch.testing.assert_close(
            got, (want[:, [2, 6, 9]].flatten(1), want[:, 12]), rtol=0, atol=1e-4
        )
