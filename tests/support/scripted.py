"""A custom logits processor, which a request controls through `extra_args`.

`script` lists tokens to force, and `ramp` adds that multiple of each token's id to its logit.
"""

import torch
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor


class Scripted(LogitsProcessor):
    def __init__(self, vllm_config, req_states):
        self.states, self.options = req_states, {}

    def add_request(self, req_idx, sampling_params):
        self.options[req_idx] = options = sampling_params.extra_args or {}
        return "script" in options or "ramp" in options

    def apply(self, logits, ctx):
        rows = zip(logits, ctx.expanded_idx_mapping.tolist(), ctx.pos.tolist(), strict=True)
        for row, slot, position in rows:
            options = self.options.get(slot, {})
            step = position + 1 - int(self.states.prompt_len.np[slot])
            if 0 <= step < len(script := options.get("script", ())):
                row[script[step]] += 1000
            row += options.get("ramp", 0) * torch.arange(len(row), device=row.device)
        return logits
