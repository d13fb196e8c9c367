"""The methods of vLLM that the plugin wraps in every supported release.

A *seam* is a place in vLLM that we wrap or read. If any seam is missing, nothing is wrapped.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from vllm_logits.protocol.worker_rpc import HEAD_METHOD, WEIGHTS_METHOD


def method_of(signature: str) -> str:
    return signature.removeprefix("async ").split()[0]


@dataclass(frozen=True)
class Seam:
    """What we use of one class of vLLM, or of the module itself if `cls` is empty.

    Attributes:
        wraps: Maps a method's whole signature, as "async name first second", to our wrapper, as
            "module:function". After "..." come the parameters that the wrapper passes on unread,
            in any order. A release may lack those, but may have no others.
        uses: The other attributes that we read, write or call, separated by spaces.
        adds: Maps the name of a new method to our function.
        mentions: Words that the module's source must contain, for what no class declares.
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


GPU = "vllm.v1.worker.gpu"
RUNNER = (f"{GPU}.model_runner", "GPUModelRunner")
WORKER = ("vllm.v1.worker.gpu_worker", "Worker")
ASYNC_LLM = ("vllm.v1.engine.async_llm", "AsyncLLM")
_CLIENT = "vllm.v1.engine.core_client"
OPENAI = "vllm.entrypoints.openai"
_TOKENS = "vllm.entrypoints.scale_out.token_in_token_out"
TOKEN_REQUEST = (f"{_TOKENS}.protocol", "GenerateRequest")
_REQUEST_OPTIONS = (
    "arrival_time lora_request tokenization_kwargs trace_headers priority session_id kv_hints"
)
ASYNC_REQUEST_OPTIONS = (
    f"{_REQUEST_OPTIONS} prompt_text data_parallel_rank reasoning_ended reasoning_parser_kwargs"
)

SHARED = (
    # Front end: admission
    Seam(
        "vllm.v1.engine.llm_engine",
        "LLMEngine",
        {
            f"add_request request_id prompt params ... {_REQUEST_OPTIONS} "
            "prompt_text": "frontend.self_check:before_request"
        },
        uses="vllm_config renderer step has_unfinished_requests abort_request is_sleeping dp_group "
        "input_processor engine_core",
    ),
    Seam(
        *ASYNC_LLM,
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
            "__init__ vllm_config ... renderer mm_registry": "frontend.admit:init_processor",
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
    # Engine core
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
        {"update_from_output scheduler_output model_runner_output": "ipc.carrier:forward_packets"},
        uses="requests kv_cache_manager",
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
    Seam(*WORKER, {"compile_or_warm_up_model": "worker.reserve:release"}),
    Seam(*WORKER, {"compile_or_warm_up_model": "worker.warmup:at_start"}),
    Seam(
        "vllm.v1.worker.startup_plan",
        "",
        {
            "compute_plan_fingerprint vllm_config ... rank world_size "
            "pp_transport": "worker.reserve:key_startup_plan"
        },
    ),
    Seam(
        f"{GPU}.sample.sampler",
        "Sampler",
        {
            "_sample_random ... processed_logits expanded_idx_mapping idx_mapping_np pos top_k "
            "top_p has_topp_only_rows use_fused_sampler": "worker.taps:tap_sampler"
        },
    ),
    Seam(
        f"{GPU}.spec_decode.rejection_sampler",
        "RejectionSampler",
        {
            "_verify ... logits draft_logits draft_sampled pos cu_num_logits idx_mapping "
            "idx_mapping_np expanded_idx_mapping expanded_local_pos seq_lens_upper_bound_np "
            "verify_draft_sampled": "worker.taps:tap_rejection_sampler"
        },
    ),
    Seam(f"{GPU}.async_utils", "AsyncOutput", {"get_output": "ipc.carrier:attach_packets"}),
    # Worker: the weights and the LM head
    Seam(
        "vllm.model_executor.models.utils",
        "AutoWeightsLoader",
        {"load_weights ... weights mapper": "ipc.weight_loads:record"},
    ),
    Seam(
        "vllm.v1.worker.worker_base",
        "WorkerBase",
        uses="model_runner",
        adds={
            HEAD_METHOD: "worker.head_reader:read_head",
            WEIGHTS_METHOD: "worker.weights:describe",
        },
    ),
    Seam(
        "vllm.model_executor.layers.vocab_parallel_embedding",
        "VocabParallelEmbedding",
        {"weight_loader ... param loaded_weight": "ipc.weight_loads:record"},
        uses="shard_indices",
    ),
    # Front end: assembly
    Seam(_CLIENT, "InprocClient", {"get_output": "ipc.carrier:remove_carriers"}),
    Seam(_CLIENT, "SyncMPClient", {"get_output": "ipc.carrier:remove_carriers"}),
    Seam(_CLIENT, "AsyncMPClient", {"async get_output_async": "ipc.carrier:remove_carriers_async"}),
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
        f"{OPENAI}.completion.serving",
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
        f"{OPENAI}.chat_completion.serving",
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
)

# If a seam is missing, these public methods of vLLM refuse requests for logits.
ENTRY_POINTS = (
    ("vllm.v1.engine.llm_engine", "LLMEngine", "add_request"),
    (*ASYNC_LLM, "add_request"),
    (f"{OPENAI}.completion.serving", "OpenAIServingCompletion", "create_completion"),
    (f"{OPENAI}.chat_completion.serving", "OpenAIServingChat", "create_chat_completion"),
)
