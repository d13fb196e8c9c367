"""LoRA adapters, and prompts that are not all tokens."""

import pytest
import safetensors.torch
import torch
import transformers
from PIL import Image
from support.adapters import LORA, adapter
from support.engines import VLLM, asking, engine, generate
from support.models import COMMON, tokenizer, tokens
from support.oracle import Oracle, check_rows

from vllm_logits import Head, score

VIEW = {"dense": True}
ASK = {"prompt": VIEW, "output": VIEW}


def test_an_adapter_gives_the_adapted_models_logits(models, oracle, tmp_path):
    lora, adapted = adapter(models["llama"], tmp_path, ["q_proj", "v_proj", "down_proj"])
    with engine(models["llama"], **LORA) as llm:
        changed, base = generate(llm, [tokens(20)] * 2, asking(ASK), lora_request=[lora, None])
        [rows] = score(llm, tokens(20), lora=lora, **VIEW)
    adapted.check_prompt(rows, tokens(20), VIEW)
    adapted.check(changed, ASK)
    oracle.check(base, ASK)
    assert (changed.prompt_logits.dense - base.prompt_logits.dense).abs().max() > 1


def test_an_adapted_head_gives_output_rows_and_refuses_prompt_rows(models, oracle, tmp_path):
    lora, adapted = adapter(models["llama"], tmp_path, ["lm_head"])
    options = {"enable_lora": True, "max_lora_rank": 8}
    options |= {"enable_lora_embedding_modules": True} if VLLM >= (0, 35) else {}
    ask = {"output": VIEW}
    with engine(models["llama"], **options) as llm:
        with pytest.raises(
            ValueError, match="prompt is not available while LoRA may adapt lm_head"
        ):
            generate(llm, [tokens(5)], asking(ASK), lora_request=lora)
        with pytest.raises(ValueError, match="head cannot be read: LoRA may adapt it"):
            Head.from_llm(llm)
        changed, base = generate(llm, [tokens(5)] * 2, asking(ask), lora_request=[lora, None])
        # With no room to copy the sampler's logits, the worker runs the LM head again.
        llm.collective_rpc("limit_copies", args=(0,))
        _, again = generate(
            llm, [tokens(5)] * 2, [asking(None), asking(ask)], lora_request=[None, lora]
        )
    adapted.check(again, ask)
    adapted.check(changed, ask)
    oracle.check(base, ask)
    assert (changed.outputs[0].logits.dense[0] - base.outputs[0].logits.dense[0]).abs().max() > 1


def check_against(output, logits, prompt_targets):
    """Checks an output against transformers' `logits` for its prompt and generated tokens."""
    split, choice = len(prompt_targets), output.outputs[0]
    check_rows(output.prompt_logits, logits[:split], prompt_targets, VIEW)
    check_rows(choice.logits, logits[split - 1 : -1], choice.token_ids, VIEW)


@torch.no_grad()
def test_prompt_embeddings_have_rows_but_no_targets(models, oracle):
    embeds = torch.randn(20, 128, generator=torch.Generator().manual_seed(0)) / 6
    ids, is_token = tokens(20), [True] * 5 + [False] * 10 + [True] * 5
    mixed = {"prompt_embeds": embeds, "prompt_token_ids": ids, "prompt_is_token_ids": is_token}
    with engine(models["llama"], enable_prompt_embeds=True) as llm:
        pure, partly, plain = generate(llm, [{"prompt_embeds": embeds}, mixed, ids], asking(ASK))
    oracle.check(plain, ASK)
    embed = oracle.model.get_input_embeddings()
    blended = torch.where(torch.tensor(is_token)[:, None], embed(torch.tensor(ids)), embeds)
    some_targets = [*ids[1:5], *[-100] * 10, *ids[15:], -100]
    for output, given, targets in ((pure, embeds, [-100] * 20), (partly, blended, some_targets)):
        whole = torch.cat([given, embed(torch.tensor(output.outputs[0].token_ids))])
        check_against(output, oracle.model(inputs_embeds=whole[None]).logits[0], targets)


@torch.no_grad()
def test_an_image_has_rows_but_no_targets(tmp_path):
    torch.manual_seed(0)
    words = tokenizer()
    image_id = words.convert_tokens_to_ids("<image>")
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    vision |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**vision),
        text_config=transformers.LlamaConfig(**COMMON),
        image_token_index=image_id,
        image_seq_length=16,
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(tmp_path)
    # vLLM expects the names that published Llava checkpoints have.
    weights = safetensors.torch.load((file := tmp_path / "model.safetensors").read_bytes())
    names = (name.replace("vision_tower.", "vision_tower.vision_model.") for name in weights)
    safetensors.torch.save_file(dict(zip(names, weights.values(), strict=True)), file)
    pixels = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    processor = transformers.LlavaProcessor(
        pixels, words, 4, vision_feature_select_strategy="default", num_additional_image_tokens=1
    )
    processor.save_pretrained(tmp_path)
    image = Image.fromarray(torch.randint(256, (16, 16, 3), dtype=torch.uint8).numpy())
    prompt = {"prompt": "See <image> here", "multi_modal_data": {"image": image}}

    with engine(str(tmp_path), max_num_batched_tokens=16) as llm:
        # A refused request must not leave its image recorded as sent to the engine core.
        with pytest.raises(ValueError, match="top_k is 999"):
            generate(llm, [prompt], asking({"prompt": {"top_k": 999}}))
        [output] = generate(llm, [prompt], asking(ASK))
        # Without the image, its placeholder ids would give plausible but wrong rows.
        for without_image in (
            lambda: score(llm, output.prompt_token_ids),
            lambda: generate(llm, [output.prompt_token_ids], asking(ASK)),
        ):
            with pytest.raises(ValueError, match=r"is a placeholder.*LLM\.chat"):
                without_image()

    ids = output.prompt_token_ids
    assert ids.count(image_id) == 16
    model = Oracle(tmp_path, transformers.AutoModelForImageTextToText).model
    whole = torch.tensor([[*ids, *output.outputs[0].token_ids]])
    logits = model(whole, pixel_values=pixels(image, return_tensors="pt").pixel_values).logits[0]
    check_against(output, logits, [-100 if id_ == image_id else id_ for id_ in [*ids[1:], -100]])
