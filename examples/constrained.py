"""Shows, token by token, how much of the model's probability a grammar removed.

Without a GPU, set LOGITS_DEVICE=cpu.
"""

from vllm import LLM, SamplingParams
from vllm.sampling_params import StructuredOutputsParams

llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", max_model_len=256)
params = SamplingParams(
    temperature=0,
    max_tokens=24,
    structured_outputs=StructuredOutputsParams(regex=r'\{"city": "[A-Z][a-z]{2,12}"\}'),
    extra_args={"logits": {"output": {}, "processed": {}}},
)
[output] = llm.chat([{"role": "user", "content": "What is the capital of France?"}], params)
[choice] = output.outputs

# The grammar's mask is the only difference between the raw and the processed logits here. So
# exp(processed logsumexp - raw logsumexp) is the probability of the tokens that it allowed.
removed = 1 - (choice.processed_logits.logsumexp - choice.logits.logsumexp).exp()
print(choice.text)
for token_id, share in zip(choice.token_ids, removed.tolist(), strict=True):
    print(f"{llm.get_tokenizer().decode(token_id)!r:>14} removed {share:.1%}")
