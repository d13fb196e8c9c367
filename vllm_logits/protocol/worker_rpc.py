"""The methods that the plugin adds to vLLM's workers, by the names that `collective_rpc` takes."""

HEAD_METHOD = "vllm_logits_head"  # It runs `read_head` of plugin/worker/head_reader.py.
WEIGHTS_METHOD = "vllm_logits_weights"  # It runs `describe` of plugin/worker/weights.py.
