"""Times `dump --ray` with two replicas until its first shard, for a corpus and for ten times that.

The model is tiny, but has SmolLM2's tokenizer and chat template, so tokenizing takes real time.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import workload  # noqa: F401  # isort: skip

import transformers
from dumping import write_chats
from support.models import SMOLLM
from timing import machine

from vllm_logits import open_store
from vllm_logits.store import manifest

CHATS = 10_000
FLAGS = ["--ray", "--replicas=2", "--top-k=8", "--shard-mib=1", "--enforce-eager"]
FLAGS += ["--max-model-len=1024", "--gpu-memory-utilization=0.2"]


def seconds_to_first_shard(folder: Path, corpus: Path) -> float:
    store = Path(tempfile.mkdtemp(dir=folder))
    # With this file, Ray does not ask a cloud's metadata address where it runs.
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    env = {"HOME": str(folder), "RAY_ADDRESS": "local", "RAY_USAGE_STATS_ENABLED": "0"}
    env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Ray then listens only on loopback.
    command = [sys.executable, "-m", "vllm_logits.cli", "dump", folder / "model", corpus, store]
    began = time.perf_counter()
    with subprocess.Popen([*command, *FLAGS], env=os.environ | env) as process:
        while not (store / manifest.JOURNAL).exists():
            assert process.poll() is None
            time.sleep(0.05)
        seconds = time.perf_counter() - began
        process.send_signal(signal.SIGINT)
    assert open_store(store, partial=True)[0].id == 0
    return seconds


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, tokenizer = Path(name), transformers.AutoTokenizer.from_pretrained(SMOLLM)
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
        config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_attention_heads=1, **sizes)
        for each in (tokenizer, transformers.LlamaForCausalLM(config)):
            each.save_pretrained(folder / "model")
        corpora = [write_chats(folder / f"{n}.jsonl", n, 120) for n in (CHATS, 10 * CHATS)]
        print(f"{machine()}; {CHATS:,} chats, and ten times as many")
        small, large = (seconds_to_first_shard(folder, corpus) for corpus in corpora)
        print(f"first shard after {small:.1f} s, and {large:.1f} s: {large / small:.2f} times")


if __name__ == "__main__":
    main()
