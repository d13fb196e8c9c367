"""On-policy distillation: a student writes, and learns from a teacher's exact distribution there.

Start the teacher's server first, and give its URL if that is not http://localhost:8000:

    vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --host 127.0.0.1 \\
        --additional-config '{"logits": {"serve_head": true}}'
"""

import os
import sys

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from vllm_logits import Client, Logits, transforms

teacher = Client(
    sys.argv[1] if sys.argv[1:] else "http://localhost:8000", os.getenv("VLLM_API_KEY")
)
teacher_head = teacher.head()  # Only hidden states cross the network, and this makes them logits.
tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
torch.manual_seed(0)
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
student = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), num_attention_heads=2, **sizes))
optimiser = torch.optim.AdamW(student.parameters(), lr=1e-2)

for step, text in enumerate(["The capital of France is", "Once upon a time,", "Water is"] * 5):
    prompts = torch.tensor([tokenizer.encode(text)] * 4)
    ids = student.generate(prompts, do_sample=True, top_k=0, min_new_tokens=16, max_new_tokens=16)
    answers = ids[:, prompts.shape[1] :]
    rows = Logits.concat(teacher.score(prompts.tolist(), answers.tolist(), hidden=True))
    # The row that predicts a token is at the position before it. beta=1 is the reverse KL.
    hidden = student.model(ids).last_hidden_state[:, prompts.shape[1] - 1 : -1].flatten(0, 1)
    loss = transforms.linear_distillation_loss(hidden, student.lm_head, rows, teacher_head, beta=1)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    print(f"step {step}: loss {loss.item():.3f}")
