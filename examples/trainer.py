"""Trains and evaluates a small student on a store, with transformers' Trainer.

Write the store of the teacher's logits first, and then run this script on it:

vllm-logits dump HuggingFaceTB/SmolLM2-135M-Instruct chats.jsonl teacher --assistant-only --top-k 64
python trainer.py teacher

The script needs `accelerate`, and does not need vLLM.
"""

import sys

import torch
import transformers

from vllm_logits import open_store, transforms


class DistillationTrainer(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"])
        rows = outputs.logits[inputs["row_mask"]]
        loss = transforms.distillation_loss(rows, inputs["logits"], beta=0.0)
        return (loss, outputs) if return_outputs else loss


store = open_store(sys.argv[1])
train, held_out = torch.utils.data.random_split(store, [0.8, 0.2], torch.Generator().manual_seed(0))

# Any model with the teacher's tokenizer will do, such as one from `from_pretrained`.
torch.manual_seed(0)
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
vocab_size = store[0].logits.vocab_size
config = transformers.LlamaConfig(vocab_size=vocab_size, num_attention_heads=2, **sizes)

arguments = transformers.TrainingArguments(
    output_dir="student",
    max_steps=20,
    learning_rate=1e-2,
    remove_unused_columns=False,  # Otherwise Trainer drops inputs that `forward` does not take.
    prediction_loss_only=True,
    report_to="none",
)
trainer = DistillationTrainer(
    transformers.LlamaForCausalLM(config), arguments, store.collate, train, held_out
)
# Our loss is a mean over one batch, so Trainer must divide it by the gradient accumulation steps.
trainer.model_accepts_loss_kwargs = False

print(f"held-out loss before: {trainer.evaluate()['eval_loss']:.3f}")
trainer.train()
print(f"held-out loss after: {trainer.evaluate()['eval_loss']:.3f}")
