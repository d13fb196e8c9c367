"""Fits one temperature to a model's next-token predictions, and plots a reliability diagram.

It writes reliability.png, and needs matplotlib. Without a GPU, set LOGITS_DEVICE=cpu.
"""

from pathlib import Path

from matplotlib.figure import Figure
from vllm import LLM, SamplingParams

from vllm_logits import Logits, transforms

texts = (Path(__file__).parent / "passages.txt").read_text().splitlines()
llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", max_model_len=256)
params = SamplingParams(max_tokens=1, extra_args={"logits": {"prompt": {"dense": True}}})
rows = [output.prompt_logits for output in llm.generate(texts, params)]
fitting, held_out = Logits.concat(rows[::2]), Logits.concat(rows[1::2])

fit = transforms.fit_temperature(fitting, bins=5)
print(f"temperature {fit.temperature:.2f}")
print(f"fitted texts: perplexity {fit.perplexity_before:.2f} -> {fit.perplexity_after:.2f}")

figure = Figure(figsize=(5, 5), layout="tight")
axes = figure.subplots()
axes.plot([0, 1], [0, 1], ":", color="grey", label="perfect calibration")
for temperature in (1.0, fit.temperature):
    bins = transforms.reliability(held_out, temperature=temperature, bins=5)
    error = transforms.calibration_error(held_out, temperature=temperature, bins=5)
    label = f"temperature {temperature:.2f}: error {error:.3f}"
    axes.plot(bins.confidence, bins.accuracy, "o-", label=label)
    print(f"held-out texts, {label}")
axes.set(xlabel="probability of the best token", ylabel="how often it was right")
axes.legend()
figure.savefig("reliability.png")
