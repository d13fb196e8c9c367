"""What the package imports or reads of vLLM, apart from the classes that `seams.py` wraps.

A test searches the whole package, except for `cpu/`, for any use of vLLM that is not listed.
"""

from vllm_logits.plugin.compat.seams import GPU, OPENAI, TOKEN_REQUEST, Seam

APP_STATE = "vllm.entrypoints.launchers.api_server.app_state"
_SERVE, _LAYERS = "vllm.entrypoints.serve", "vllm.model_executor.layers"
_FLAGS = "stream stream_options echo max_tokens prompt_logprobs return_token_ids use_beam_search n"

# Maps "module:Class", or "module:" for a module's own names, to `Seam.uses`.
_USES = {
    # Starting an engine
    "vllm.entrypoints.llm:LLM": "from_engine_args llm_engine model_config renderer generate "
    "collective_rpc",
    "vllm.engine.arg_utils:EngineArgs": "add_cli_args from_cli_args create_model_config revision "
    "trust_remote_code hf_overrides kv_cache_dtype max_model_len tensor_parallel_size "
    "pipeline_parallel_size distributed_executor_backend",
    "vllm.utils.argparse_utils:FlexibleArgumentParser": "parse_args",
    "vllm.v1.engine.core_client:EngineCoreClient": "shutdown",
    # Configuration
    "vllm.envs:": "VLLM_API_KEY VLLM_ENABLE_STARTUP_PLAN VLLM_USE_RUST_FRONTEND",
    "vllm.platforms.interface:Platform": "device_type",
    "vllm.config.vllm:VllmConfig": "model_config cache_config parallel_config scheduler_config "
    "lora_config speculative_config kv_transfer_config watermark_config additional_config "
    "instance_id num_speculative_tokens device_config observability_config",
    "vllm.config.model:ModelConfig": "model dtype head_dtype max_model_len get_vocab_size "
    "get_hidden_size hf_config hf_text_config is_diffusion is_encoder_decoder logprobs_mode "
    "max_logprobs quantization logits_processors runner_type return_sampling_mask "
    "try_get_generation_config get_diff_sampling_param",
    "vllm.config.cache:CacheConfig": "kv_sharing_fast_prefill swa_bounded_replay "
    "kv_cache_memory_bytes num_gpu_blocks_override enable_prefix_caching cache_dtype",
    "vllm.config.parallel:ParallelConfig": "distributed_executor_backend enable_eplb "
    "enable_batch_sharded_sampling",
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
    "vllm.inputs.engine:": "tokens_input",
    "vllm.exceptions:VLLMValidationError": "parameter value",
    "vllm.exceptions:GenerationError": "",
    "vllm.v1.request:Request": "sampling_params client_index num_tokens lora_request cache_salt "
    "block_hashes update_block_hashes is_finished",
    "vllm.v1.engine:EngineCoreRequest": "request_id sampling_params prompt_token_ids prompt_embeds "
    "resumable mm_features",
    "vllm.v1.engine:EngineCoreOutput": "request_id new_token_ids routed_experts kv_transfer_params",
    "vllm.v1.engine:EngineCoreOutputs": "outputs",
    "vllm.v1.engine:FinishReason": "ERROR",
    "vllm.v1.engine.output_processor:OutputProcessorOutput": "request_outputs reqs_to_abort",
    "vllm.v1.engine.output_processor:RequestOutputCollector": "put",
    "vllm.outputs:RequestOutput": "request_id outputs finished prompt_token_ids prompt_logprobs",
    "vllm.outputs:CompletionOutput": "index text token_ids logprobs finish_reason stop_reason",
    "vllm.lora.request:LoRARequest": "lora_name lora_int_id lora_path load_inplace",
    "vllm.logprobs:Logprob": "logprob",
    "vllm.multimodal.inputs:MultiModalFeatureSpec": "mm_position",
    "vllm.multimodal.inputs:PlaceholderRange": "extract_embeds_range",
    # Worker
    "vllm.v1.executor.abstract:Executor": "collective_rpc is_sleeping",
    "vllm.v1.core.sched.output:SchedulerOutput": "scheduled_new_reqs",
    "vllm.v1.core.sched.output:NewRequestData": "req_id sampling_params prompt_token_ids "
    "prompt_is_token_ids mm_features prefill_token_ids",
    f"{GPU}.input_batch:InputBatch": "req_ids query_start_loc cu_num_logits logits_indices "
    "positions num_scheduled_tokens num_draft_tokens_per_req num_computed_prefill_tokens_np "
    "prefill_len_np",
    f"{GPU}.sample.output:SamplerOutput": "sampled_token_ids",
    "vllm.v1.outputs:ModelRunnerOutput": "req_ids prompt_token_id_logprobs_dict",
    "vllm.v1.sample.ops.topk_topp_sampler:": "apply_top_k_top_p",
    "vllm.utils.gpu_sync_debug:": "gpu_sync_allowed",
    "vllm.distributed.parallel_state:": "get_tp_group get_pcp_group",
    "vllm.distributed.parallel_state:GroupCoordinator": "world_size rank_in_group cpu_group",
    # Worker: the weights and the LM head
    "vllm.model_executor.models.interfaces_base:VllmModelForTextGeneration": "compute_logits",
    f"{_LAYERS}.logits_processor:LogitsProcessor": "forward scale soft_cap org_vocab_size "
    "logits_as_input head_dtype",
    f"{_LAYERS}.vocab_parallel_embedding:VocabParallelEmbeddingShardIndices": "org_vocab_end_index "
    "org_vocab_start_index",
    "vllm.v1.worker.lora_model_runner_mixin:LoRAModelRunnerMixin": "lora_manager",
    "vllm.lora.worker_manager:WorkerLoRAManager": "_adapter_manager",
    "vllm.lora.model_manager:LoRAModelManager": "list_adapters",
    "vllm.lora.lora_model:LoRAModel": "loras",
    "vllm.lora.lora_weights:LoRALayerWeights": "lora_a lora_b",
    "vllm.lora.layers.logits_processor:LogitsProcessorWithLoRA": "",
    # HTTP
    f"{_SERVE}.middleware.authenticate:AuthenticationMiddleware": "verify_token",
    f"{_SERVE}.engine.serving:BaseServing": "create_error_response _check_model model_config",
    f"{_SERVE}.engine.protocol:ModelCard": "id root",
    f"{_SERVE}.engine.protocol:ErrorResponse": "error",
    f"{_SERVE}.engine.protocol:ErrorInfo": "message",
    f"{_SERVE}.tokenize.serving:ServingTokenization": "online_renderer",
    f"{_SERVE}.tokenize.protocol:TokenizeChatRequest": "model messages",
    f"{OPENAI}.models.serving:OpenAIServingModels": "show_available_models lora_requests",
    f"{OPENAI}.completion.protocol:CompletionRequest": _FLAGS,
    f"{OPENAI}.completion.protocol:CompletionResponse": "choices usage metrics",
    f"{OPENAI}.chat_completion.protocol:ChatCompletionRequest": f"{_FLAGS} include_reasoning "
    "max_completion_tokens messages build_tok_params",
    ":".join(TOKEN_REQUEST): "stream stream_options sampling_params return_token_ids",
    "vllm.entrypoints.generate.base.protocol:StreamOptions": "include_usage continuous_usage_stats",
    # Tokenizers and chat templates
    "vllm.renderers.base:BaseRenderer": "tokenizer get_tokenizer model_config render_cmpl",
    "vllm.renderers.params:TokenizeParams": "add_special_tokens",
    "vllm.renderers.registry:": "renderer_from_config",
    "vllm.renderers.hf:": "HfRenderer resolve_chat_template",
    "vllm.renderers.online_renderer:OnlineRenderer": "render_chat renderer use_harmony parser "
    "enable_auto_tools",
    "vllm.tokenizers.protocol:TokenizerLike": "get_vocab max_chars_per_token eos_token_id "
    "convert_tokens_to_ids apply_chat_template",
    "vllm.tokenizers.registry:": "cached_tokenizer_from_config",
    "vllm.tokenizers.mistral:MistralTokenizer": "IS_MISTRAL_TOKENIZER",
}
# Maps a module to `Seam.mentions`.
_MENTIONS = {
    f"{GPU}.sample.sampler": "use_fused_sampler:",
    f"{_LAYERS}.logits_processor": "lm_head: embedding_bias:",
    f"{_LAYERS}.vocab_parallel_embedding": 'register_parameter("weight"',
    APP_STATE: "state.args state.engine_client state.serving_tokenization "
    "state.openai_serving_models",
    "vllm.entrypoints.launchers.launcher": "args.uds",
    f"{_SERVE}.middleware.register": "args.api_key",
}

READS = [Seam(*place.partition(":")[::2], uses=names) for place, names in _USES.items()]
READS += [Seam(module, "", mentions=words) for module, words in _MENTIONS.items()]
