"""Times a decode step on the CPU fallback and in transformers, with SmolLM2-135M in float32."""

import os
from functools import partial

os.environ |= {
    "LOGITS_DEVICE": "cpu",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_LEVEL": "ERROR",
}

import torch
import transformers
from timing import machine, medians
from vllm import LLM, SamplingParams

MODEL, PROMPT, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", list(range(100, 116)), 32
# Each entry has the same options twice: for vLLM, and for transformers.
SAMPLING = {
    "greedy": ({"temperature": 0}, {"do_sample": False}),
    "top-p": ({"top_p": 0.9}, {"do_sample": True, "top_p": 0.9, "top_k": 0}),
}


def main() -> None:
    llm = LLM(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    def fallback(options: dict, count: int) -> list[int]:
        params = SamplingParams(max_tokens=count, ignore_eos=True, **options)
        [output] = llm.generate({"prompt_token_ids": PROMPT}, params, use_tqdm=False)
        return list(output.outputs[0].token_ids)

    def reference(options: dict, count: int) -> list[int]:
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        return model.generate(torch.tensor([PROMPT]), **lengths, **options)[0, -count:].tolist()

    assert fallback(SAMPLING["greedy"][0], 8) == reference(SAMPLING["greedy"][1], 8)
    print(machine())
    print("| sampling | fallback, ms a step | transformers, ms a step | ratio |\n|---|---|---|---|")
    for name, options in SAMPLING.items():
        runs = {"ours": partial(fallback, options[0]), "theirs": partial(reference, options[1])}
        cases = {f"{who} {n}": partial(run, n) for who, run in runs.items() for n in (1, STEPS + 1)}
        seconds = medians(cases, rounds=5)
        # A run that generates one token is only a prefill, so the difference is decode time.
        ours, theirs = ((seconds[f"{w} {STEPS + 1}"] - seconds[f"{w} 1"]) / STEPS for w in runs)
        print(f"| {name} | {ours * 1e3:.0f} | {theirs * 1e3:.0f} | {ours / theirs:.2f} |")


if __name__ == "__main__":
    main()
