"""The routes that the plugin adds to vLLM's API server. Their paths are relative to `/v1/`."""

MODEL = "logits/model"
HEAD = "logits/head"
TOKENIZE = "logits/tokenize"

FORMAT_VERSION = 1  # The replies of MODEL and HEAD carry this number as `format_version`.
