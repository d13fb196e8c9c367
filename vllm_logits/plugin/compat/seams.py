"""The classes of vLLM that the plugin wraps. Nothing is wrapped unless all are found.

`reads.py` adds what is only imported or read, and `versions.py` what differs between releases.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field


def method_of(signature: str) -> str:
    return signature.removeprefix("async ").split()[0]


@dataclass(frozen=True)
class Seam:
    """One vLLM class; or, where `cls` is empty, the names in a module.

    Attributes:
        wraps: Maps a method's whole signature, as "async name first second", to our wrapper, as
            "module:function". After "..." come the parameters that the wrapper passes on unread,
            in any order. A release may lack those, but may have no others.
        uses: The other attributes that we read, write or call.
        adds: Maps the name of a new method to our function.
        mentions: What the module's source must still spell, for attributes that no class declares.
    """

    module: str
    cls: str
    wraps: Mapping[str, str] = field(default_factory=dict)
    uses: str = ""
    adds: Mapping[str, str] = field(default_factory=dict)
    mentions: str = ""

    def __str__(self) -> str:
        names = ", ".join([method_of(signature) for signature in self.wraps] or ["attributes"])
        return f"{self.cls or self.module} ({names})"


RUNNER = ("vllm.v1.worker.gpu.model_runner", "GPUModelRunner")
_CLIENT = "vllm.v1.engine.core_client"
_OPENAI = "vllm.entrypoints.openai"
_TOKENS = "vllm.entrypoints.scale_out.token_in_token_out"
TOKEN_REQUEST = (f"{_TOKENS}.protocol", "GenerateRequest")
_TOKENIZE = "vllm.entrypoints.serve.tokenize"
_FLAGS = "stream stream_options echo max_tokens prompt_logprobs return_token_ids use_beam_search"
_REQUEST_OPTIONS = (
    "arrival_time lora_request tokenization_kwargs trace_headers priority session_id kv_hints"
)
ASYNC_REQUEST_OPTIONS = (
    f"{_REQUEST_OPTIONS} prompt_text data_parallel_rank reasoning_ended reasoning_parser_kwargs"
)
_SAMPLER = "vllm.v1.worker.gpu.sample.sampler"
_WARM_UP = "compile_or_warm_up_model"

SHARED = (
    # Front: admission
    Seam(
        "vllm.v1.engine.llm_engine",
        "LLMEngine",
        {
            f"add_request request_id prompt params ... {_REQUEST_OPTIONS} "
            "prompt_text": "frontend.self_check:before_request"
        },
        uses="vllm_config renderer step has_unfinished_requests abort_request is_sleeping dp_group "
        "input_processor",
    ),
    Seam(
        "vllm.v1.engine.async_llm",
        "AsyncLLM",
        {
            "async add_request request_id prompt params ... "
            f"{ASYNC_REQUEST_OPTIONS}": "frontend.self_check:before_async_request"
        },
        uses="vllm_config model_config renderer generate collective_rpc is_sleeping "
        "input_processor notify_kv_transfer_request_rejected",
    ),
    Seam(
        "vllm.v1.engine.input_processor",
        "InputProcessor",
        {
            "__init__ vllm_config ... renderer mm_registry": "frontend.admit:start_front",
            "process_inputs request_id prompt params ... supported_tasks data_parallel_rank "
            f"resumable {_REQUEST_OPTIONS}": "frontend.admit:admit_request",
        },
        uses="vllm_config renderer",
    ),
    Seam(
        "vllm.v1.engine.parallel_sampling",
        "ParentRequest",
        {"get_child_info index": "frontend.admit:child_params"},
        uses="child_requests",
    ),
    # Core
    Seam(
        "vllm.v1.request",
        "Request",
        uses="sampling_params client_index num_tokens lora_request cache_salt block_hashes "
        "update_block_hashes is_finished",
    ),
    Seam(
        "vllm.v1.engine.core",
        "EngineCore",
        {
            "_initialize_kv_caches vllm_config": "worker.reserve:explain_shortage",
            "add_request request ... request_wave": "core.stale_cache:add_request",
            "collective_rpc method ... timeout args kwargs": "core.stale_cache:around_rpc",
            "add_lora lora_request": "core.stale_cache:add_lora",
            "remove_lora lora_id": "core.stale_cache:remove_lora",
        },
        uses="vllm_config scheduler model_executor",
    ),
    Seam(
        "vllm.v1.core.kv_cache_manager",
        "KVCacheManager",
        {
            "get_computed_blocks request ... max_cache_hit_length": "core.stale_cache:look_up",
            "reset_prefix_cache": "core.stale_cache:reset",
        },
    ),
    Seam(
        "vllm.v1.core.sched.scheduler",
        "Scheduler",
        {"update_from_output scheduler_output model_runner_output": "ipc.carrier:forward"},
        uses="requests kv_cache_manager",
    ),
    Seam(
        "vllm.v1.engine",
        "EngineCoreOutput",
        uses="request_id new_token_ids routed_experts kv_transfer_params",
    ),
    # Worker
    Seam(
        *RUNNER,
        {
            "add_requests scheduler_output": "worker.capture:add_requests",
            "_remove_request req_id": "worker.capture:remove_request",
            "sample hidden_states input_batch ... grammar_output": "worker.capture:sample",
            "sample_tokens ... grammar_output": "worker.capture:sample_tokens",
            "profile_run ... randomize_inputs": "worker.reserve:reserve",
        },
        uses="model is_last_pp_rank device dtype vllm_config model_config parallel_config",
    ),
    Seam("vllm.v1.worker.gpu_worker", "Worker", {_WARM_UP: "worker.reserve:release"}),
    Seam("vllm.v1.worker.gpu_worker", "Worker", {_WARM_UP: "worker.warmup:at_start"}),
    Seam(
        "vllm.v1.worker.startup_plan",
        "",
        {
            "compute_plan_fingerprint vllm_config ... rank world_size "
            "pp_transport": "worker.reserve:key_startup_plan"
        },
    ),
    Seam(
        _SAMPLER,
        "Sampler",
        {
            "_sample_random ... processed_logits expanded_idx_mapping idx_mapping_np pos top_k "
            "top_p has_topp_only_rows use_fused_sampler": "worker.taps:tap_sampler"
        },
    ),
    Seam(_SAMPLER, "", mentions="use_fused_sampler:"),
    Seam(
        "vllm.v1.worker.gpu.spec_decode.rejection_sampler",
        "RejectionSampler",
        {
            "_verify ... logits draft_logits draft_sampled pos cu_num_logits idx_mapping "
            "idx_mapping_np expanded_idx_mapping expanded_local_pos seq_lens_upper_bound_np "
            "verify_draft_sampled": "worker.taps:tap_rejection_sampler"
        },
    ),
    Seam("vllm.v1.worker.gpu.async_utils", "AsyncOutput", {"get_output": "ipc.carrier:attach"}),
    Seam(
        "vllm.v1.worker.gpu.input_batch",
        "InputBatch",
        uses="req_ids query_start_loc cu_num_logits logits_indices positions num_scheduled_tokens "
        "num_draft_tokens_per_req num_computed_prefill_tokens_np prefill_len_np",
    ),
    Seam(
        "vllm.v1.core.sched.output",
        "NewRequestData",
        uses="req_id sampling_params prompt_token_ids prompt_is_token_ids mm_features "
        "prefill_token_ids",
    ),
    Seam("vllm.v1.outputs", "ModelRunnerOutput", uses="prompt_token_id_logprobs_dict"),
    # Worker: the weights and the head
    Seam(
        "vllm.model_executor.models.utils",
        "AutoWeightsLoader",
        {"load_weights ... weights mapper": "worker.weights:note_load"},
    ),
    Seam(
        "vllm.v1.worker.worker_base",
        "WorkerBase",
        uses="model_runner",
        adds={
            "vllm_logits_head": "worker.head_reader:answer",
            "vllm_logits_weights": "worker.weights:describe",
        },
    ),
    Seam(
        "vllm.model_executor.layers.vocab_parallel_embedding",
        "VocabParallelEmbedding",
        {"weight_loader ... param loaded_weight": "worker.weights:note_load"},
        uses="shard_indices",
    ),
    Seam(
        "vllm.model_executor.layers.logits_processor",
        "LogitsProcessor",
        uses="scale soft_cap org_vocab_size logits_as_input head_dtype",
    ),
    # Front: assembly
    Seam(_CLIENT, "InprocClient", {"get_output": "ipc.carrier:take_off"}),
    Seam(_CLIENT, "SyncMPClient", {"get_output": "ipc.carrier:take_off"}),
    Seam(_CLIENT, "AsyncMPClient", {"async get_output_async": "ipc.carrier:take_off_async"}),
    Seam(
        "vllm.v1.engine.output_processor",
        "OutputProcessor",
        {
            "add_request request ... prompt parent_req request_index "
            "queue": "frontend.assemble:add_request",
            "process_outputs engine_core_outputs engine_core_timestamp iteration_stats ... "
            "weight_version packed_logprobs first_output_idx": "frontend.assemble:process_outputs",
        },
        uses="request_states",
    ),
    Seam(
        "vllm.v1.engine.output_processor",
        "RequestState",
        {
            "_new_completion_output ... token_ids finish_reason "
            "stop_reason": "frontend.assemble:attach_generated",
            "make_request_output ... new_token_ids pooling_output finish_reason stop_reason "
            "kv_transfer_params ec_transfer_params error": "frontend.assemble:attach_prompt",
        },
        uses="request_id parent_req request_index queue external_req_id",
    ),
    Seam(
        "vllm.outputs", "RequestOutput", {"add next_output aggregate": "frontend.attributes:merge"}
    ),
    # HTTP
    Seam(
        "vllm.entrypoints.launchers.app",
        "",
        {"init_entrypoints_middleware args app ... supported_tasks": "http.middleware:extend_app"},
    ),
    Seam(
        "vllm.entrypoints.serve.middleware.authenticate",
        "AuthenticationMiddleware",
        uses="verify_token",
    ),
    Seam(
        f"{_OPENAI}.completion.serving",
        "OpenAIServingCompletion",
        {
            "async create_completion request raw_request": "http.handlers:serve",
            "async completion_stream_generator request engine_inputs result_generator request_id "
            "created_time model_name ... num_prompts tokenizer "
            "request_metadata": "http.stream:completion_stream",
        },
        uses="engine_client enable_force_include_usage enable_prompt_tokens_details "
        "enable_per_request_metrics request_output_to_completion_response",
    ),
    Seam(
        f"{_OPENAI}.chat_completion.serving",
        "OpenAIServingChat",
        {
            "async create_chat_completion request raw_request": "http.handlers:serve",
            "async chat_completion_stream_generator request result_generator request_id "
            "model_name ... conversation tokenizer request_metadata chat_template_kwargs "
            "mm_token_counts": "http.stream:chat_stream",
        },
        uses="engine_client parser_cls enable_force_include_usage",
    ),
    Seam(
        f"{_TOKENS}.serving",
        "ServingTokens",
        {
            "async serve_tokens request raw_request": "http.handlers:serve_tokens",
            "async serve_tokens_stream_generator request result_generator "
            "request_id ... model_name request_metadata processors": "http.stream:token_stream",
        },
        uses="engine_client",
    ),
    Seam(f"{_TOKENIZE}.serving", "ServingTokenization", uses="online_renderer"),
    Seam(f"{_TOKENIZE}.protocol", "TokenizeChatRequest", uses="model messages"),
    Seam(f"{_OPENAI}.completion.protocol", "CompletionRequest", uses=_FLAGS),
    Seam(
        f"{_OPENAI}.chat_completion.protocol",
        "ChatCompletionRequest",
        uses=f"{_FLAGS} include_reasoning",
    ),
    Seam(
        *TOKEN_REQUEST,
        uses="stream stream_options sampling_params return_token_ids",
    ),
)

# Where a logits request is refused when a seam is missing. These are vLLM's public entrances.
ENTRANCES = (
    ("vllm.v1.engine.llm_engine", "LLMEngine", "add_request"),
    ("vllm.v1.engine.async_llm", "AsyncLLM", "add_request"),
    (f"{_OPENAI}.completion.serving", "OpenAIServingCompletion", "create_completion"),
    (f"{_OPENAI}.chat_completion.serving", "OpenAIServingChat", "create_chat_completion"),
)
