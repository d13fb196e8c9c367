"""TRL's trainers on tiny models. TRL is imported late, as most tests do without it."""

import torch
import transformers

from support.models import tokenizer, tokens

PROMPTS = ["Hi", "What is the capital of France?", "Count to three.", "a" * 40]
SETTINGS = {
    "max_steps": 2,
    "per_device_train_batch_size": 2,
    "max_completion_length": 12,
    "learning_rate": 1e-3,
    "logging_steps": 1,
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "report_to": "none",
    "save_strategy": "no",
    "disable_tqdm": True,
}


def load(path):
    """Eager, since the other kinds of attention leave out Gemma's cap on it."""
    return transformers.AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager")


def _arguments(student, config, folder, settings):
    from datasets import Dataset

    return {
        "model": load(student) if isinstance(student, str) else student,
        "args": config(output_dir=str(folder), **SETTINGS | settings),
        "train_dataset": Dataset.from_dict({"prompt": PROMPTS}),
        "processing_class": tokenizer(),
    }


def local(student, teacher, folder, **settings):
    import trl

    teacher = load(teacher) if isinstance(teacher, str) else teacher
    arguments = _arguments(student, trl.DistillationConfig, folder, settings)
    return trl.DistillationTrainer(teacher_model=teacher, **arguments)


def remote(student, client, folder, changed=None, **settings):
    import trl

    from vllm_logits.integrations.trl import RemoteDistillationTrainer

    arguments = _arguments(student, trl.DistillationConfig, folder, settings) | (changed or {})
    return RemoteDistillationTrainer(teacher=client, **arguments)


def on_top_k(student, url, key, folder, changed=None, **settings):
    from trl.experimental.server_distillation import (
        ServerDistillationConfig,
        ServerDistillationTrainer,
    )

    from vllm_logits.integrations.trl import TeacherClient

    settings = {"teacher_model_server_url": url, "beta": 0.0, "loss_top_k": 8} | settings
    arguments = _arguments(student, ServerDistillationConfig, folder, settings) | (changed or {})
    with TeacherClient(url, key).standing_in():
        return ServerDistillationTrainer(**arguments)


def on_iw_opd(student, url, key, folder, changed=None):
    from trl.experimental.iw_opd import IWOPDConfig, IWOPDTrainer

    from vllm_logits.integrations.trl import TeacherClient

    settings = {"use_teacher_server": True, "teacher_model_server_url": url}
    arguments = _arguments(student, IWOPDConfig, folder, settings) | (changed or {})
    with TeacherClient(url, key).standing_in():
        return IWOPDTrainer(**arguments)


def batch():
    """Padded on both sides, with a tool's tokens, a one-token completion and a masked one."""
    prompt_lengths, completion_lengths = torch.tensor([[40, 3, 17, 9], [20, 11, 1, 0]])
    tool_mask = torch.ones(4, 20, dtype=torch.long)
    tool_mask[0, 5:9] = 0
    return {
        "prompt_ids": torch.tensor([tokens(40, seed) for seed in range(4)]),
        "prompt_mask": (torch.arange(40).flip(0) < prompt_lengths[:, None]).long(),
        "completion_ids": torch.tensor([tokens(20, seed) for seed in range(4)]),
        "completion_mask": (torch.arange(20) < completion_lengths[:, None]).long(),
        "tool_mask": tool_mask,
    }


def loss_and_gradients(trainer, inputs):
    trainer.model.zero_grad()
    loss = trainer.compute_loss(trainer.model, inputs)
    loss.backward()
    return {"loss": loss.detach()} | {
        n: p.grad.clone() for n, p in trainer.model.named_parameters()
    }


def check_close(got, want):
    """Within 1e-4 of each tensor's largest value, which is stricter for small gradients."""
    assert got.keys() == want.keys()
    assert want["loss"] > 1e-3
    for name, tensor in want.items():
        # A key's bias has no gradient, but for rounding.
        scale = min(1.0, max(1e-3, float(tensor.abs().max())))
        torch.testing.assert_close(got[name], tensor, rtol=0, atol=1e-4 * scale)


def losses(trainer):
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
