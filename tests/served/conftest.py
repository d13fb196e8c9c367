import pytest
from support.servers import FORK, OFFERS_HEAD, serve

PARSERS = {
    "reasoning_parser": "deepseek_r1",
    "tool_call_parser": "hermes",
    "enable_auto_tool_choice": True,
    "logits_processors": "support.scripted:Scripted",
    "enable_scale_out": True,
}


@pytest.fixture(scope="package")
def server(models):
    """With no setting of ours."""
    with serve(models["llama"], **PARSERS) as server:
        yield server


@pytest.fixture(scope="package")
def stock(models):
    """The same, without the plugin."""
    with serve(models["llama"], FORK | {"VLLM_PLUGINS": "vllm_logits_cpu"}, **PARSERS) as server:
        yield server


@pytest.fixture(scope="package")
def guarded(models):
    """A wide vocabulary, a key, and every setting changed."""
    settings = {
        "max_request_bytes": 60 << 20,
        "max_inflight_bytes": 64 << 20,
        "stall_timeout_seconds": 4,
        "allowed_views": ["dense", "top_k"],
        "max_ids_per_row": 100,
        "always_return_token_ids": True,
    }
    env = FORK | {"LOGITS_IN_PROMPT_LOGPROBS": "1", "VLLM_MAX_COMPLETION_PROMPTS": "10"}
    options = {"api_key": "key", "enable_scale_out": True, "enable_prompt_tokens_details": True}
    with serve(models["wide"], env, additional_config={"logits": settings}, **options) as server:
        yield server


@pytest.fixture(scope="package")
def public(models):
    """Has no key, and allows dense rows to anyone. Its steps are large, and a top_k of 13 fails."""
    settings = {"allowed_views": ["top_k", "dense", "hidden"], "serve_head": True}
    options = {"max_num_seqs": 400, "max_num_batched_tokens": 1024}
    options |= {"worker_extension_cls": "support.failing.Failing"}
    with serve(models["llama"], FORK, additional_config={"logits": settings}, **options) as server:
        yield server


@pytest.fixture(scope="package")
def teacher(models):
    """Gives away its head, which has a soft cap, to those who have its key."""
    with serve(models["gemma2"], FORK, **OFFERS_HEAD, api_key="key") as server:
        yield server
