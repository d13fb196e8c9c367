"""What the plugin imports or reads of vLLM, beside the classes that it wraps (`seams.py`).

A test looks through the plugin's source for anything that neither file lists.
"""

from vllm_logits.plugin.compat.seams import Seam

_SERVE, _MODELS = "vllm.entrypoints.serve", "vllm.model_executor"

READS = (
    # Configuration
    Seam("vllm.envs", "", uses="VLLM_API_KEY VLLM_ENABLE_STARTUP_PLAN"),
    Seam("vllm.platforms.interface", "Platform", uses="device_type"),
    Seam(
        "vllm.config.vllm",
        "VllmConfig",
        uses="model_config cache_config parallel_config scheduler_config lora_config "
        "speculative_config kv_transfer_config watermark_config additional_config instance_id "
        "num_speculative_tokens device_config observability_config",
    ),
    Seam(
        "vllm.config.model",
        "ModelConfig",
        uses="dtype head_dtype max_model_len get_vocab_size get_hidden_size hf_config "
        "hf_text_config is_diffusion is_encoder_decoder logprobs_mode max_logprobs quantization "
        "logits_processors runner_type "
        "return_sampling_mask try_get_generation_config",
    ),
    Seam(
        "vllm.config.cache",
        "CacheConfig",
        uses="kv_sharing_fast_prefill swa_bounded_replay kv_cache_memory_bytes "
        "num_gpu_blocks_override enable_prefix_caching",
    ),
    Seam(
        "vllm.config.parallel",
        "ParallelConfig",
        uses="distributed_executor_backend enable_batch_sharded_sampling enable_eplb",
    ),
    Seam("vllm.config.scheduler", "SchedulerConfig", uses="max_num_batched_tokens max_num_seqs"),
    Seam("vllm.config.device", "DeviceConfig", uses="device_type"),
    Seam("vllm.config.observability", "ObservabilityConfig", uses="jit_monitor_mode"),
    Seam("vllm.config.lora", "LoRAConfig", uses="target_modules"),
    Seam("vllm.config.speculative", "SpeculativeConfig", uses="rejection_sample_method"),
    # Requests and their outputs
    Seam(
        "vllm.sampling_params",
        "SamplingParams",
        uses="n max_tokens extra_args output_kind detokenize stop prompt_logprobs flat_logprobs "
        "prompt_logprob_start skip_reading_prefix_cache trace_decode_token_ids stop_token_ids "
        "skip_special_tokens spaces_between_special_tokens",
    ),
    Seam("vllm.inputs.engine", "", uses="tokens_input"),
    Seam("vllm.exceptions", "VLLMValidationError", uses="parameter value"),
    Seam("vllm.exceptions", "GenerationError"),
    Seam(
        "vllm.v1.engine",
        "EngineCoreRequest",
        uses="prompt_token_ids prompt_embeds resumable mm_features",
    ),
    Seam("vllm.v1.engine", "EngineCoreOutputs", uses="outputs"),
    Seam("vllm.v1.engine", "FinishReason", uses="ERROR"),
    Seam(
        "vllm.v1.engine.output_processor",
        "OutputProcessorOutput",
        uses="request_outputs reqs_to_abort",
    ),
    Seam("vllm.outputs", "RequestOutput", uses="outputs finished prompt_logprobs"),
    Seam(
        "vllm.outputs", "CompletionOutput", uses="text token_ids logprobs finish_reason stop_reason"
    ),
    Seam("vllm.lora.request", "LoRARequest", uses="lora_name lora_int_id lora_path load_inplace"),
    Seam("vllm.logprobs", "Logprob", uses="logprob"),
    Seam("vllm.multimodal.inputs", "MultiModalFeatureSpec", uses="mm_position"),
    Seam("vllm.multimodal.inputs", "PlaceholderRange", uses="extract_embeds_range"),
    Seam(
        "vllm.renderers.base",
        "BaseRenderer",
        uses="tokenizer get_tokenizer model_config",
    ),
    Seam(
        "vllm.tokenizers.protocol",
        "TokenizerLike",
        uses="get_vocab max_chars_per_token eos_token_id convert_tokens_to_ids apply_chat_template",
    ),
    # Worker
    Seam("vllm.v1.executor.abstract", "Executor", uses="collective_rpc is_sleeping"),
    Seam("vllm.v1.worker.lora_model_runner_mixin", "LoRAModelRunnerMixin", uses="lora_manager"),
    Seam("vllm.lora.worker_manager", "WorkerLoRAManager", uses="_adapter_manager"),
    Seam("vllm.lora.model_manager", "LoRAModelManager", uses="list_adapters"),
    Seam("vllm.lora.lora_model", "LoRAModel", uses="loras"),
    Seam("vllm.lora.lora_weights", "LoRALayerWeights", uses="lora_a lora_b"),
    Seam("vllm.distributed.parallel_state", "", uses="get_tp_group get_pcp_group"),
    Seam(
        "vllm.distributed.parallel_state",
        "GroupCoordinator",
        uses="world_size rank_in_group cpu_group",
    ),
    Seam("vllm.v1.core.sched.output", "SchedulerOutput", uses="scheduled_new_reqs"),
    Seam("vllm.v1.worker.gpu.sample.output", "SamplerOutput", uses="sampled_token_ids"),
    Seam("vllm.v1.sample.ops.topk_topp_sampler", "", uses="apply_top_k_top_p"),
    Seam("vllm.utils.gpu_sync_debug", "", uses="gpu_sync_allowed"),
    Seam(f"{_MODELS}.models.interfaces_base", "VllmModelForTextGeneration", uses="compute_logits"),
    Seam(
        f"{_MODELS}.layers.vocab_parallel_embedding",
        "VocabParallelEmbeddingShardIndices",
        uses="org_vocab_start_index org_vocab_end_index",
    ),
    # HTTP
    Seam(
        "vllm.entrypoints.launchers.api_server.app_state",
        "",
        mentions="state.args state.engine_client state.serving_tokenization "
        "state.openai_serving_models",
    ),
    Seam("vllm.entrypoints.launchers.launcher", "", mentions="args.uds"),
    Seam(f"{_SERVE}.middleware.register", "", mentions="args.api_key"),
    Seam(f"{_SERVE}.engine.serving", "BaseServing", uses="create_error_response _check_model"),
    Seam(f"{_SERVE}.engine.protocol", "ModelCard", uses="id root"),
    Seam(
        "vllm.entrypoints.openai.completion.protocol",
        "CompletionResponse",
        uses="choices usage metrics",
    ),
    Seam(
        "vllm.entrypoints.generate.base.protocol",
        "StreamOptions",
        uses="include_usage continuous_usage_stats",
    ),
    Seam(
        "vllm.entrypoints.openai.models.serving",
        "OpenAIServingModels",
        uses="show_available_models lora_requests",
    ),
    # The chat renderer
    Seam("vllm.renderers.params", "TokenizeParams", uses="add_special_tokens"),
    Seam(
        "vllm.entrypoints.openai.chat_completion.protocol",
        "ChatCompletionRequest",
        uses="build_tok_params",
    ),
    Seam("vllm.renderers.registry", "", uses="renderer_from_config"),
    Seam("vllm.renderers.hf", "", uses="HfRenderer resolve_chat_template"),
    Seam(
        "vllm.renderers.online_renderer",
        "OnlineRenderer",
        uses="render_chat renderer use_harmony parser enable_auto_tools",
    ),
    Seam("vllm.tokenizers.registry", "", uses="cached_tokenizer_from_config"),
    Seam("vllm.tokenizers.mistral", "MistralTokenizer", uses="IS_MISTRAL_TOKENIZER"),
)
