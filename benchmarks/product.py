"""The head's tiled product on a CPU beside torch's plain one, alone and with the cores shared."""

import subprocess
import sys
from functools import partial

import torch
from timing import machine, medians

from vllm_logits.compute.budget import MAX_CHUNK_ROWS
from vllm_logits.compute.device import Workspace
from vllm_logits.compute.kernels import native

VOCAB, WIDTH = 151_936, 256


def main() -> None:
    hidden, weight = torch.randn(MAX_CHUNK_ROWS, WIDTH), torch.randn(VOCAB, WIDTH)
    out = Workspace().empty("logits", (len(hidden), VOCAB), hidden.dtype, hidden.device)
    cases = {
        "plain": partial(torch.mm, hidden, weight.T, out=out),
        "tiled": partial(native.multiply, hidden, weight, None, out),
    }
    torch.testing.assert_close(cases["tiled"](), hidden @ weight.T)
    print(f"{machine()}\n\n| busy processes | plain, ms | tiled, ms | ratio |\n|---|---|---|---|")
    for count in (0, 1, torch.get_num_threads(), 2 * torch.get_num_threads()):
        busy = [subprocess.Popen([sys.executable, "-c", "while 1: pass"]) for _ in range(count)]
        try:
            plain, tiled = medians(cases, rounds=9).values()
        finally:
            for process in busy:
                process.kill()
        print(f"| {count} | {1e3 * plain:.0f} | {1e3 * tiled:.0f} | {plain / tiled:.2f} |")


if __name__ == "__main__":
    main()
