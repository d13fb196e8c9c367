"""Trains a small student for a few steps on tokens sampled from a teacher's distribution.

Without a GPU, set LOGITS_DEVICE=cpu.
"""

from pathlib import Path

import torch
import transformers
from vllm import LLM, SamplingParams

from vllm_logits import Logits, transforms

texts = (Path(__file__).parent / "passages.txt").read_text().splitlines()[:12]
llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", max_model_len=256)
# At each position, 64 sampled tokens replace the teacher's 49,152 logits. Unlike the top k, they
# give an unbiased estimate of the loss. Each text gets its own seed, so its draws are independent.
params = [
    SamplingParams(max_tokens=1, extra_args={"logits": {"prompt": {"sample": 64, "seed": seed}}})
    for seed in range(len(texts))
]
outputs = llm.generate(texts, params)
teacher = Logits.concat(output.prompt_logits for output in outputs)

torch.manual_seed(0)
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
config = transformers.LlamaConfig(vocab_size=teacher.vocab_size, num_attention_heads=2, **sizes)
student = transformers.LlamaForCausalLM(config)
optimiser = torch.optim.AdamW(student.parameters(), lr=1e-2)
sequences = [torch.tensor(output.prompt_token_ids) for output in outputs]
batch = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=-1)

for step in range(12):
    # The teacher's rows line up with the positions of transformers' logits, so neither is shifted.
    loss = transforms.distillation_loss(student(batch.clamp(min=0)).logits[batch >= 0], teacher)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    print(f"step {step}: loss {loss.item():.3f}")
