"""`axolotl train` runs on our export with the configuration that we print, but for its student."""

import json
import os
import shutil
import subprocess

import pytest
import torch
import yaml
from support.commands import forked, succeeds
from support.corpora import ENGINE, write_jsonl
from support.docs import ROOT
from support.models import tokenizer
from support.oracle import Oracle

# The second record is longer than Axolotl's default limit, and neither fills a padded batch.
PAIRS = [("Say it: ", "once."), ("And again, " * 50, "at some length.")]


def test_its_loss_is_that_of_transformers_for_a_student_that_pads_on_the_left(models, tmp_path):
    records = [{"prompt": prompt[:-1], "completion": f" {reply}"} for prompt, reply in PAIRS]
    corpus, store = write_jsonl(tmp_path / "in.jsonl", records), tmp_path / "s"
    flags = ["--top-k=16", "--temperature=2", *ENGINE, "--max-model-len=600"]
    teacher, student = (with_longer_context(models[x], tmp_path / x) for x in ("llama", "tied"))
    succeeds(forked("dump", teacher, corpus, store, *flags))
    printed = succeeds(forked("export", store, tmp_path / "x.parquet", "--layout", "axolotl"))

    config = yaml.safe_load(printed) | {"base_model": str(student), "logging_steps": 1}
    config |= {"bf16": False, "fp16": False}  # On a CPU, Axolotl would choose float16, and fail.
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config | {"save_steps": 1}))
    env = os.environ | {"AXOLOTL_DO_NOT_TRACK": "1", "HF_HOME": str(tmp_path), "PYTHONPATH": ""}
    command = [ROOT / ".venv/axolotl/bin/axolotl", "train", "config.yaml", "--launcher", "python"]
    env["PATH"] = f"{command[0].parent}:{env['PATH']}"
    succeeds(subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True))
    state = json.loads((tmp_path / "distilled/checkpoint-1/trainer_state.json").read_text())

    losses = []
    for prompt, reply in PAIRS:
        ids = tokenizer().encode(prompt[:-1]), tokenizer().encode(f" {reply}")
        p, q = (Oracle(model).generated(*ids) for model in (teacher, student))
        top = p.topk(16).indices
        log_p, log_q = ((x.gather(1, top) / 2).log_softmax(1) for x in (p, q))
        hard = torch.nn.functional.cross_entropy(q, torch.tensor(ids[1]), reduction="none")
        losses.append(0.9 * 2**2 * (log_p.exp() * (log_p - log_q)).sum(1) + 0.1 * hard)
    want = torch.cat(losses).mean().item()
    assert state["log_history"][0]["loss"] == pytest.approx(want, rel=1e-3)


def with_longer_context(model, folder):
    shutil.copytree(model, folder)
    changes = {"config": {"max_position_embeddings": 1024}}
    changes["tokenizer_config"] = {"padding_side": "left", "pad_token": "<eos>"}
    for name, change in changes.items():
        file = folder / f"{name}.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | change))
    return folder
