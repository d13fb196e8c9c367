"""Compiles the Triton kernels as `cuda` launches them, and prints a line of JSON for each.

This runs as a script, since Triton either interprets or compiles for the life of a process.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from vllm_logits.compute.kernels import cuda, reduce_uniform, triton_kernels
from vllm_logits.compute.kernels.layout import Groups, Ragged


class Compiler:
    def __init__(self, kernel, architecture):
        self.kernel, self.target = kernel, GPUTarget("cuda", architecture, 32)

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *arguments, num_warps=4):
        signature, constants, hints = {}, {}, {}
        for i, (parameter, value) in enumerate(zip(self.kernel.params, arguments, strict=True)):
            signature[parameter.name] = (
                "constexpr" if parameter.is_constexpr else mangle_type(value)
            )
            if parameter.is_constexpr:
                constants[parameter.name] = value
            elif torch.is_tensor(value) or (value % 16 == 0 and not parameter.do_not_specialize):
                hints[i,] = [["tt.divisibility", 16]]
        source = ASTSource(self.kernel, signature, constants, hints)
        code = triton.compile(source, self.target, {"num_warps": num_warps}).asm
        with tempfile.NamedTemporaryFile() as file:
            file.write(code["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
            usage = subprocess.check_output(command, text=True)
        facts = {"kernel": self.kernel.__name__, "constants": constants}
        facts |= {name.lower(): int(n) for name, n in re.findall(r"(REG|STACK):(\d+)", usage)}
        facts["target"] = re.search(r"\.target sm_(\d+)", code["ptx"])[1]
        print(json.dumps(facts | {"wide_loads": "ld.global.v4" in code["ptx"]}))


if __name__ == "__main__":
    for name in ("sweep", "finish", "select", "pick", "descend", "raise_peaks"):
        setattr(triton_kernels, name, Compiler(getattr(triton_kernels, name), int(sys.argv[1])))
    for dtype, vocab_size, top_k in json.loads(sys.argv[2]):
        logits = torch.zeros(1, vocab_size, dtype=getattr(torch, dtype))
        zero, one = torch.zeros(1, dtype=torch.int64), Ragged.uniform(1, 1, logits.device)
        reduce_uniform(cuda.reduce, logits, zero, top_k, 1.0)
        cuda.gather(logits, zero.int(), zero, one)
        cuda.pool(logits, Groups(zero, zero, zero), logits)
        cuda.draw(logits.float(), zero, zero, one)
