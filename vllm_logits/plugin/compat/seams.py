"""What the package wraps, imports or reads of vLLM in every supported release.

A *seam* is a place in vLLM that we wrap or read. If any seam is missing, nothing is wrapped.
A test searches the whole package, except for `cpu/`, for any use of vLLM that is not listed.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from vllm_logits.protocol.worker_rpc import HEAD_METHOD, WEIGHTS_METHOD


def method_of(signature: str) -> str:
    return signature.removeprefix("async ").split()[0]


@dataclass(frozen=True)
class Seam:
    """What we use of one class or module of vLLM.

    Attributes:
        place: "module:Class", or "module" for a module's own names.
        wraps: Maps a method's whole signature, as "async name first second", to our wrapper, as
            "module:function". After "..." come the parameters that the wrapper passes on unread,
            in any order. A release may lack those, but may have no others.
        uses: The other attributes that we read, write or call, separated by spaces.
        adds: Maps the name of a new method to our function.
        mentions: Words that the module's source must contain, for what no class declares.
        since: The first release of vLLM that the seam applies to.
        before: The first release that it no longer applies to, if there is one.
    """

    place: str
    wraps: Mapping[str, str] = field(default_factory=dict)
    uses: str = ""
    adds: Mapping[str, str] = field(default_factory=dict)
    mentions: str = ""
    since: tuple[int, int] = (0, 0)
    before: tuple[int, int] | None = None

    @property
    def module(self) -> str:
        return self.place.partition(":")[0]

    @property
    def cls(self) -> str:
        return self.place.partition(":")[2]

    def __str__(self) -> str:
        names = ", ".join([method_of(signature) for signature in self.wraps] or ["attributes"])
        return f"{self.cls or self.module} ({names})"


GPU = "vllm.v1.worker.gpu"
_OPENAI = "vllm.entrypoints.openai"
_TOKENS = "vllm.entrypoints.scale_out.token_in_token_out"
RUNNER = f"{GPU}.model_runner:GPUModelRunner"
WORKER = "vllm.v1.worker.gpu_worker:Worker"
_LLM_ENGINE = "vllm.v1.engine.llm_engine:LLMEngine"
ASYNC_LLM = "vllm.v1.engine.async_llm:AsyncLLM"
_COMPLETIONS = f"{_OPENAI}.completion.serving:OpenAIServingCompletion"
_CHATS = f"{_OPENAI}.chat_completion.serving:OpenAIServingChat"
APP_STATE = "vllm.entrypoints.launchers.api_server.app_state"
TOKEN_REQUEST = f"{_TOKENS}.protocol:GenerateRequest"
_SERVE, _LAYERS = "vllm.entrypoints.serve", "vllm.model_executor.layers"
_FLAGS = "stream stream_options echo max_tokens prompt_logprobs return_token_ids use_beam_search n"
_CLIENT = "vllm.v1.engine.core_client"
_REQUEST_OPTIONS = (
    "arrival_time lora_request tokenization_kwargs trace_headers priority session_id kv_hints"
)
ASYNC_REQUEST_OPTIONS = (
    f"{_REQUEST_OPTIONS} prompt_text data_parallel_rank reasoning_ended reasoning_parser_kwargs"
)

# Maps a place to its `Seam.wraps`.
_WRAPS = {
    # Front end: admission
    _LLM_ENGINE: {
        f"add_request request_id prompt params ... {_REQUEST_OPTIONS} "
        "prompt_text": "frontend.self_check:before_request"
    },
    ASYNC_LLM: {
        "async add_request request_id prompt params ... "
        f"{ASYNC_REQUEST_OPTIONS}": "frontend.self_check:before_async_request"
    },
    "vllm.v1.engine.input_processor:InputProcessor": {
        "__init__ vllm_config ... renderer mm_registry": "frontend.admit:init_processor",
        "process_inputs request_id prompt params ... supported_tasks data_parallel_rank "
        f"resumable {_REQUEST_OPTIONS}": "frontend.admit:admit_request",
    },
    "vllm.v1.engine.parallel_sampling:ParentRequest": {
        "get_child_info index": "frontend.admit:child_params"
    },
    # Engine core
    "vllm.v1.engine.core:EngineCore": {
        "_initialize_kv_caches vllm_config": "worker.reserve:explain_shortage",
        "preprocess_add_request request": "ipc.specs:receive_spec",
        "add_request request ... request_wave": "core.stale_cache:add_request",
        "collective_rpc method ... timeout args kwargs": "core.stale_cache:around_rpc",
        "add_lora lora_request": "core.stale_cache:add_lora",
        "remove_lora lora_id": "core.stale_cache:remove_lora",
    },
    "vllm.v1.core.kv_cache_manager:KVCacheManager": {
        "get_computed_blocks request ... max_cache_hit_length": "core.stale_cache:look_up",
        "reset_prefix_cache": "core.stale_cache:reset",
    },
    "vllm.v1.core.sched.scheduler:Scheduler": {
        "update_from_output scheduler_output model_runner_output": "ipc.carrier:forward_packets"
    },
    # Worker
    RUNNER: {
        "load_model ... load_dummy_weights *args model weights_allocation_context "
        "runtime_allocation_context **kwargs": "worker.layer_taps:load_model",
        "add_requests scheduler_output": "worker.capture:add_requests",
        "_remove_request req_id": "worker.capture:remove_request",
        "sample hidden_states input_batch ... grammar_output": "worker.capture:sample",
        "sample_tokens ... grammar_output": "worker.capture:sample_tokens",
        "profile_run ... randomize_inputs": "worker.reserve:reserve",
    },
    WORKER: {"compile_or_warm_up_model": "worker.warmup:at_start"},
    "vllm.v1.worker.cpu_worker:CPUWorker": {"compile_or_warm_up_model": "worker.warmup:at_start"},
    "vllm.v1.worker.startup_plan": {
        "compute_plan_fingerprint vllm_config ... rank world_size "
        "pp_transport": "worker.reserve:key_startup_plan"
    },
    f"{GPU}.sample.sampler:Sampler": {
        "_sample_random ... processed_logits expanded_idx_mapping idx_mapping_np pos top_k "
        "top_p has_topp_only_rows use_fused_sampler": "worker.taps:tap_sampler"
    },
    f"{GPU}.spec_decode.rejection_sampler:RejectionSampler": {
        "_verify ... logits draft_logits draft_sampled pos cu_num_logits idx_mapping "
        "idx_mapping_np expanded_idx_mapping expanded_local_pos seq_lens_upper_bound_np "
        "verify_draft_sampled": "worker.taps:tap_rejection_sampler"
    },
    f"{GPU}.async_utils:AsyncOutput": {"get_output": "ipc.carrier:attach_packets"},
    # Worker: the weights
    "vllm.model_executor.models.utils:AutoWeightsLoader": {
        "load_weights ... weights mapper": "ipc.weight_loads:record"
    },
    "vllm.model_executor.layers.vocab_parallel_embedding:VocabParallelEmbedding": {
        "weight_loader ... param loaded_weight": "ipc.weight_loads:record"
    },
    # Front end: messages to and from the engine core
    f"{_CLIENT}:InprocClient": {"get_output": "ipc.carrier:remove_carriers"},
    f"{_CLIENT}:SyncMPClient": {
        "_send_input request_type request": "ipc.specs:send_spec",
        "get_output": "ipc.carrier:remove_carriers",
    },
    f"{_CLIENT}:AsyncMPClient": {
        "_send_input request_type request engine": "ipc.specs:send_spec",
        "async get_output_async": "ipc.carrier:remove_carriers_async",
    },
    # Front end: assembly
    "vllm.v1.engine.output_processor:OutputProcessor": {
        "add_request request ... prompt parent_req request_index "
        "queue": "frontend.assemble:add_request",
        "abort_requests ... request_ids internal": "frontend.assemble:abort_requests",
        "process_outputs engine_core_outputs engine_core_timestamp iteration_stats ... "
        "weight_version packed_logprobs first_output_idx": "frontend.assemble:process_outputs",
    },
    "vllm.v1.engine.output_processor:RequestState": {
        "_new_completion_output ... token_ids finish_reason "
        "stop_reason": "frontend.assemble:attach_generated",
        "_new_request_output ... external_req_id outputs finished kv_transfer_params "
        "ec_transfer_params error num_cached_tokens "
        "num_cache_creation_tokens": "frontend.assemble:attach_prompt",
    },
    "vllm.outputs:RequestOutput": {"add next_output aggregate": "frontend.attributes:merge"},
    # HTTP
    "vllm.entrypoints.launchers.app": {
        "init_entrypoints_middleware args app ... supported_tasks": "http.middleware:extend_app"
    },
    _COMPLETIONS: {
        "async create_completion request raw_request": "http.handlers:serve",
        "async completion_stream_generator request engine_inputs result_generator request_id "
        "created_time model_name ... num_prompts tokenizer "
        "request_metadata": "http.stream:completion_stream",
    },
    _CHATS: {
        "async create_chat_completion request raw_request": "http.handlers:serve",
        "async chat_completion_stream_generator request result_generator request_id "
        "model_name ... conversation tokenizer request_metadata chat_template_kwargs "
        "mm_token_counts": "http.stream:chat_stream",
    },
    f"{_TOKENS}.serving:ServingTokens": {
        "async serve_tokens request raw_request": "http.handlers:serve_tokens",
        "async serve_tokens_stream_generator request result_generator "
        "request_id ... model_name request_metadata processors": "http.stream:token_stream",
    },
}
# Maps a place to its `Seam.adds`.
_ADDS = {
    "vllm.v1.worker.worker_base:WorkerBase": {
        HEAD_METHOD: "worker.head_reader:read_head",
        WEIGHTS_METHOD: "worker.weights:describe",
    }
}
# Maps a place to its `Seam.uses`.
_USES = {
    # Engines
    "vllm.entrypoints.llm:LLM": "from_engine_args llm_engine model_config renderer generate "
    "collective_rpc",
    "vllm.engine.arg_utils:EngineArgs": "add_cli_args from_cli_args create_model_config revision "
    "trust_remote_code hf_overrides kv_cache_dtype max_model_len tensor_parallel_size "
    "pipeline_parallel_size distributed_executor_backend",
    "vllm.utils.argparse_utils:FlexibleArgumentParser": "parse_args",
    "vllm.v1.engine.core_client:EngineCoreClient": "shutdown",
    _LLM_ENGINE: "vllm_config renderer step has_unfinished_requests abort_request is_sleeping "
    "dp_group input_processor engine_core collective_rpc",
    ASYNC_LLM: "vllm_config model_config renderer generate collective_rpc is_sleeping "
    "input_processor notify_kv_transfer_request_rejected",
    "vllm.v1.engine.input_processor:InputProcessor": "vllm_config renderer",
    "vllm.v1.engine.core:EngineCore": "vllm_config scheduler model_executor",
    "vllm.v1.core.sched.scheduler:Scheduler": "requests kv_cache_manager",
    # Configuration
    "vllm.envs": "VLLM_API_KEY VLLM_ENABLE_STARTUP_PLAN VLLM_USE_RUST_FRONTEND",
    "vllm.platforms.interface:Platform": "device_type",
    "vllm.config.vllm:VllmConfig": "model_config cache_config parallel_config scheduler_config "
    "lora_config speculative_config kv_transfer_config watermark_config additional_config "
    "instance_id num_speculative_tokens device_config observability_config",
    "vllm.config.model:ModelConfig": "model dtype head_dtype max_model_len get_vocab_size "
    "get_hidden_size hf_config hf_text_config is_diffusion is_encoder_decoder logprobs_mode "
    "max_logprobs quantization logits_processors runner_type return_sampling_mask "
    "try_get_generation_config get_diff_sampling_param get_total_num_hidden_layers "
    "using_transformers_backend",
    "vllm.config.cache:CacheConfig": "kv_sharing_fast_prefill swa_bounded_replay "
    "kv_cache_memory_bytes num_gpu_blocks_override enable_prefix_caching cache_dtype",
    "vllm.config.parallel:ParallelConfig": "distributed_executor_backend enable_eplb "
    "enable_batch_sharded_sampling pipeline_parallel_size prefill_context_parallel_size "
    "use_ubatching use_sequence_parallel_moe",
    "vllm.config.scheduler:SchedulerConfig": "max_num_batched_tokens max_num_seqs",
    "vllm.config.device:DeviceConfig": "device_type",
    "vllm.config.observability:ObservabilityConfig": "jit_monitor_mode",
    "vllm.config.lora:LoRAConfig": "target_modules",
    "vllm.config.speculative:SpeculativeConfig": "rejection_sample_method",
    # Requests and their outputs
    "vllm.sampling_params:SamplingParams": "n max_tokens extra_args output_kind detokenize stop "
    "prompt_logprobs flat_logprobs prompt_logprob_start skip_reading_prefix_cache stop_token_ids "
    "trace_decode_token_ids skip_special_tokens spaces_between_special_tokens",
    "vllm.sampling_params:RequestOutputKind": "DELTA FINAL_ONLY",
    "vllm.inputs.engine": "tokens_input",
    "vllm.exceptions:VLLMValidationError": "parameter value",
    "vllm.exceptions:GenerationError": "",
    "vllm.v1.request:Request": "sampling_params client_index num_tokens lora_request cache_salt "
    "block_hashes update_block_hashes is_finished",
    "vllm.v1.engine:EngineCoreRequest": "request_id sampling_params prompt_token_ids prompt_embeds "
    "resumable mm_features client_index",
    "vllm.v1.engine:EngineCoreOutput": "request_id new_token_ids routed_experts kv_transfer_params",
    "vllm.v1.engine:EngineCoreOutputs": "outputs",
    "vllm.v1.engine:FinishReason": "ERROR",
    "vllm.v1.engine.parallel_sampling:ParentRequest": "child_requests",
    "vllm.v1.engine.output_processor:RequestState": "request_id parent_req request_index queue "
    "external_req_id",
    "vllm.v1.engine.output_processor:OutputProcessor": "request_states",
    "vllm.v1.engine.output_processor:OutputProcessorOutput": "request_outputs reqs_to_abort",
    "vllm.v1.engine.output_processor:RequestOutputCollector": "put",
    "vllm.outputs:RequestOutput": "request_id outputs finished prompt_token_ids prompt_logprobs",
    "vllm.outputs:CompletionOutput": "index text token_ids logprobs finish_reason stop_reason",
    "vllm.lora.request:LoRARequest": "lora_name lora_int_id lora_path load_inplace",
    "vllm.logprobs:Logprob": "logprob",
    "vllm.multimodal.inputs:MultiModalFeatureSpec": "mm_position",
    "vllm.multimodal.inputs:PlaceholderRange": "extract_embeds_range",
    # Worker
    RUNNER: "model is_last_pp_rank device dtype vllm_config model_config parallel_config "
    "req_states execute_model execute_model_state use_aux_hidden_state_outputs",
    WORKER: "execute_model sample_tokens",
    f"{GPU}.states:RequestState": "req_id_to_index max_num_reqs",
    "vllm.v1.worker.worker_base:WorkerBase": "model_runner",
    "vllm.v1.executor.abstract:Executor": "collective_rpc is_sleeping",
    "vllm.v1.core.sched.output:SchedulerOutput": "scheduled_new_reqs",
    "vllm.v1.core.sched.output:NewRequestData": "req_id sampling_params prompt_token_ids "
    "prompt_is_token_ids mm_features prefill_token_ids",
    f"{GPU}.input_batch:InputBatch": "idx_mapping_np query_start_loc cu_num_logits logits_indices "
    "positions num_scheduled_tokens num_draft_tokens_per_req num_computed_prefill_tokens_np "
    "prefill_len_np num_tokens",
    f"{GPU}.sample.output:SamplerOutput": "sampled_token_ids",
    "vllm.v1.outputs:ModelRunnerOutput": "prompt_token_id_logprobs_dict",
    "vllm.v1.sample.ops.topk_topp_sampler": "apply_top_k_top_p",
    "vllm.utils.gpu_sync_debug": "gpu_sync_allowed",
    "vllm.distributed.parallel_state": "get_tp_group get_pcp_group",
    "vllm.distributed.parallel_state:GroupCoordinator": "world_size rank_in_group cpu_group",
    # Worker: the layers
    f"{GPU}.model_runner:ExecuteModelState": "input_batch hidden_states aux_hidden_states",
    f"{GPU}.warmup": "warmup_kernels",
    "vllm.model_executor.model_loader.utils": "get_model_cls",
    "vllm.model_executor.models.interfaces": "supports_eagle3",
    "vllm.model_executor.models.interfaces:SupportsEagle3": "set_aux_hidden_state_layers",
    f"{_LAYERS}.layernorm:RMSNorm": "variance_epsilon",
    # Worker: the weights and the LM head
    "vllm.model_executor.models.interfaces_base:VllmModelForTextGeneration": "compute_logits",
    f"{_LAYERS}.logits_processor:LogitsProcessor": "forward scale soft_cap org_vocab_size "
    "logits_as_input head_dtype",
    f"{_LAYERS}.vocab_parallel_embedding:VocabParallelEmbedding": "shard_indices",
    f"{_LAYERS}.vocab_parallel_embedding:VocabParallelEmbeddingShardIndices": "org_vocab_end_index "
    "org_vocab_start_index",
    "vllm.v1.worker.lora_model_runner_mixin:LoRAModelRunnerMixin": "lora_manager",
    "vllm.lora.worker_manager:WorkerLoRAManager": "_adapter_manager",
    "vllm.lora.model_manager:LoRAModelManager": "list_adapters",
    "vllm.lora.lora_model:LoRAModel": "loras",
    "vllm.lora.lora_weights:LoRALayerWeights": "lora_a lora_b",
    "vllm.lora.layers.logits_processor:LogitsProcessorWithLoRA": "",
    # HTTP
    _COMPLETIONS: "engine_client enable_force_include_usage enable_prompt_tokens_details "
    "enable_per_request_metrics request_output_to_completion_response",
    _CHATS: "engine_client parser_cls enable_force_include_usage",
    f"{_TOKENS}.serving:ServingTokens": "engine_client",
    f"{_SERVE}.middleware.authenticate:AuthenticationMiddleware": "verify_token",
    f"{_SERVE}.engine.serving:BaseServing": "create_error_response _check_model model_config",
    f"{_SERVE}.engine.protocol:ModelCard": "id root",
    f"{_SERVE}.engine.protocol:ErrorResponse": "error",
    f"{_SERVE}.engine.protocol:ErrorInfo": "message",
    f"{_SERVE}.tokenize.serving:ServingTokenization": "online_renderer",
    f"{_SERVE}.tokenize.protocol:TokenizeChatRequest": "model messages",
    f"{_OPENAI}.models.serving:OpenAIServingModels": "show_available_models lora_requests",
    f"{_OPENAI}.completion.protocol:CompletionRequest": _FLAGS,
    f"{_OPENAI}.completion.protocol:CompletionResponse": "choices usage metrics",
    f"{_OPENAI}.chat_completion.protocol:ChatCompletionRequest": f"{_FLAGS} include_reasoning "
    "max_completion_tokens messages build_tok_params",
    TOKEN_REQUEST: "stream stream_options sampling_params return_token_ids",
    "vllm.entrypoints.generate.base.protocol:StreamOptions": "include_usage continuous_usage_stats",
    # Tokenizers and chat templates
    "vllm.renderers.base:BaseRenderer": "tokenizer get_tokenizer model_config render_cmpl",
    "vllm.renderers.params:TokenizeParams": "add_special_tokens",
    "vllm.renderers.registry": "renderer_from_config",
    "vllm.renderers.hf": "HfRenderer resolve_chat_template",
    "vllm.renderers.online_renderer:OnlineRenderer": "render_chat renderer use_harmony parser "
    "enable_auto_tools",
    "vllm.tokenizers.protocol:TokenizerLike": "get_vocab max_chars_per_token eos_token_id "
    "convert_tokens_to_ids apply_chat_template",
    "vllm.tokenizers.registry": "cached_tokenizer_from_config",
    "vllm.tokenizers.mistral:MistralTokenizer": "IS_MISTRAL_TOKENIZER",
}
# Maps a module to its `Seam.mentions`.
_MENTIONS = {
    f"{GPU}.model_runner": "dummy_run=True",
    f"{GPU}.sample.sampler": "use_fused_sampler:",
    f"{_LAYERS}.logits_processor": "lm_head: embedding_bias:",
    f"{_LAYERS}.vocab_parallel_embedding": 'register_parameter("weight"',
    APP_STATE: "state.args state.engine_client state.serving_tokenization "
    "state.openai_serving_models",
    "vllm.entrypoints.launchers.launcher": "args.uds",
    f"{_SERVE}.middleware.register": "args.api_key",
}

SHARED = [
    Seam(place, _WRAPS.get(place, {}), _USES.get(place, ""), _ADDS.get(place, {}))
    for place in _WRAPS | _ADDS | _USES
] + [Seam(module, mentions=words) for module, words in _MENTIONS.items()]

# If a seam is missing, these public methods of vLLM refuse requests for logits.
ENTRY_POINTS = {
    _LLM_ENGINE: "add_request",
    ASYNC_LLM: "add_request",
    _COMPLETIONS: "create_completion",
    _CHATS: "create_chat_completion",
}
