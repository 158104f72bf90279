"""Tiny random-weight models for (nearly) every transformers causal-LM architecture.

model, inputs = build("gemma2")         # text model
model, inputs = build("vlm:qwen2_vl")   # image-text-to-text model, with pixel inputs

Every model is sized on the meta device before it is allocated.
"""

import copy
import dataclasses
from unittest import mock

import torch
import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto import modeling_auto

VOCAB, HIDDEN, HEADS, HEAD_DIM, LAYERS = 211, 64, 4, 16, 2
MAX_PARAMS = 20_000_000
IMAGE_TOKEN = 200  # text inputs only use ids in [10, 150)
VLMS = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "gemma3", "llava", "idefics3"]


def _each(value, names):
    return dict.fromkeys(names.split(), value)


# Applied to every config (and sub-config) that has the field.
SHRINK = {
    **_each(VOCAB, "vocab_size vocab_size_per_layer_input decoder_vocab_size encoder_hash_byte_group_vocab"),
    **_each(
        HIDDEN,
        "hidden_size d_model n_embd emb_dim embed_dim embedding_dim embedding_size word_embed_proj_dim "
        "lru_width attention_hidden_size input_embedding_size output_embedding_size out_hidden_size",
    ),
    **_each(
        96,
        "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim d_inner n_inner dff dim_ff d_ff "
        "ffn_hidden_size intermediate_size_mlp dense_intermediate_size mlp_intermediate_size feed_forward_size "
        "prefix_dense_intermediate_size",
    ),
    **_each(
        32,
        "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
        "expert_ffn_hidden_size moe_shared_expert_intermediate_size expert_intermediate_size",
    ),
    **_each(
        LAYERS,
        "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth num_blocks "
        "num_decoder_layers num_encoder_layers num_layers_per_stack",
    ),
    **_each(
        HEADS,
        "num_attention_heads num_key_value_heads n_head n_heads num_heads decoder_attention_heads "
        "encoder_attention_heads attention_heads num_decoder_attention_heads num_encoder_attention_heads "
        "swa_num_attention_heads swa_num_key_value_heads linear_num_key_heads linear_num_value_heads "
        "linear_num_heads index_n_heads",
    ),
    **_each(
        HEAD_DIM,
        "head_dim dim_head kv_channels v_head_dim kv_lora_rank q_lora_rank o_lora_rank swa_head_dim "
        "global_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim index_head_dim "
        "hidden_size_per_layer_input attention_head_size",
    ),
    **_each(
        8,
        "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state ssm_state_size state_size "
        "mamba_chunk_size chunk_size index_topk",
    ),
    **_each(4, "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num"),
    **_each(2, "num_experts_per_tok moe_topk moe_k top_k_experts moe_top_k num_experts_per_token"),
    **_each(1, "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers"),
    **_each(0, "num_kv_shared_layers num_nextn_predict_layers"),
    **_each(256, "max_position_embeddings n_positions max_seq_len max_target_positions"),
    "is_decoder": True,
    "use_mamba_kernels": False,  # some releases raise without them
}

# Non-default values for whatever sits between the hidden states and `.logits`.
HEAD_TRANSFORMS = {
    "final_logit_softcapping": 0.7,
    "logits_soft_cap": 0.7,
    "output_logit_soft_cap": 0.7,
    "logit_scale": 0.37,
    "logits_scaling": 2.5,
    "lm_head_multiplier": 1.7,
    "output_multiplier": 1.3,
    "logits_mup_width_multiplier": 3.0,
    "dim_model_base": 24,
    "unpadded_vocab_size": VOCAB - 8,
}

# Per-config-type fields that generic shrinking gets wrong.
OVERRIDES = {
    "dbrx": dict(
        attn_config=dict(kv_n_heads=HEADS, rope_theta=1e4, clip_qkv=8.0),
        ffn_config=dict(hidden_size=HIDDEN, ffn_hidden_size=HIDDEN),
    ),
    "dots1": dict(n_shared_experts=1),
    "gpt_neo": dict(attention_types=[[["global", "local"], 1]]),
    "kolibri1_1": dict(index_num_heads=1),
    "lfm2_moe": dict(layer_types=["conv", "full_attention"]),
    "longcat_flash": dict(head_dim=8),
    "mamba2": dict(num_heads=8),
    "mimo_v2_flash": dict(num_key_value_heads=2, head_dim=24),
    "reformer": dict(axial_pos_embds=False, attn_layers=["local", "local"]),
    "xmod": dict(default_language="en_XX"),
    "zamba": dict(num_hidden_layers=3, layers_block_type=["mamba", "hybrid", "hybrid"], attention_hidden_size=128),
    "zamba2": dict(layers_block_type=["mamba", "hybrid"]),
    "zaya": dict(num_experts_per_tok=1),
}


def _shrunk_kwargs(default):
    """Constructor arguments for a tiny version of the config instance `default`."""
    fields = {f.name for f in dataclasses.fields(default)}
    kwargs = {k: v for k, v in {**SHRINK, **HEAD_TRANSFORMS}.items() if k in fields}
    if "qk_rope_head_dim" in kwargs:  # latent attention derives head_dim itself
        kwargs.pop("head_dim", None)
    for name in fields:
        value = vars(default).get(name)
        if isinstance(value, PreTrainedConfig):
            kwargs[name] = _tiny_config(type(value), value)
        elif name.endswith(("_token_id", "_token_index")) and value is not None:
            if max(value if isinstance(value, (list, tuple)) else [value]) >= 10:
                kwargs[name] = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}.get(name, 199)
        elif "drop" in name and isinstance(value, float):
            kwargs[name] = 0.0
        elif name in ("layer_types", "mlp_layer_types") and value:
            kinds = list(dict.fromkeys(value))
            kwargs[name] = (kinds * LAYERS)[:LAYERS]
    return kwargs


def _tiny_config(cls, default=None, **extra):
    default = cls() if default is None else default
    return cls(**{**_shrunk_kwargs(default), **copy.deepcopy(OVERRIDES.get(cls.model_type, {})), **extra})


def text_inputs(batch=2, length=9, seed=0):
    ids = torch.randint(10, 150, (batch, length), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def _vlm(model_type):
    """(config, inputs) for an image-text-to-text model: one 4-token image per row."""
    cls = CONFIG_MAPPING[model_type]
    default, inputs = cls(), text_inputs(length=12)
    inputs["input_ids"][:, 2:6] = IMAGE_TOKEN
    is_image = (inputs["input_ids"] == IMAGE_TOKEN).long()
    text, vision, top = {}, {"image_size": 16, "patch_size": 4}, {}
    if model_type.startswith("qwen"):
        text = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
        vision = {"patch_size": 4}
        if model_type == "qwen3_vl":
            vision["deepstack_visual_indexes"] = [0]
        top = {"image_token_id": IMAGE_TOKEN}
        inputs.update(
            pixel_values=torch.randn(32, 96), image_grid_thw=torch.tensor([[1, 4, 4]] * 2), mm_token_type_ids=is_image
        )
    elif model_type == "gemma3":
        top = {"image_token_index": IMAGE_TOKEN, "mm_tokens_per_image": 4}
        inputs.update(pixel_values=torch.randn(2, 3, 16, 16), token_type_ids=is_image)
    elif model_type == "llava":
        vision["patch_size"], top = 8, {"image_token_index": IMAGE_TOKEN, "image_seq_length": 4}
        inputs.update(pixel_values=torch.randn(2, 3, 16, 16))
    elif model_type == "idefics3":
        top = {"image_token_id": IMAGE_TOKEN, "scale_factor": 2}
        inputs.update(pixel_values=torch.randn(2, 1, 3, 16, 16))
    top["text_config"] = _tiny_config(type(default.text_config), **text)
    top["vision_config"] = _tiny_config(type(default.vision_config), **vision)
    return _tiny_config(cls, **top), inputs


def build(model_type, **config_overrides):
    """Return `(model, inputs)`: a seeded fp32 model in eval mode and keyword inputs for its forward."""
    torch.manual_seed(0)
    if model_type.startswith("vlm:"):
        model_type = model_type[4:]
        name = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[model_type]
        config, inputs = _vlm(model_type)
    else:
        name = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]
        config, inputs = _tiny_config(CONFIG_MAPPING[model_type], **config_overrides), text_inputs()
    with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):  # some modules look for kernels on import
        cls = getattr(transformers, name)
    if cls.config_class is type(getattr(config, "text_config", None)):
        config = config.text_config
    with torch.device("meta"):
        probe = cls._from_config(copy.deepcopy(config))
    size = sum(t.numel() for t in (*probe.parameters(), *probe.buffers()))
    if size > MAX_PARAMS:
        raise MemoryError(f"{model_type}: {size:,} parameters after shrinking")
    model = cls._from_config(config).float().eval()
    head = model.get_output_embeddings()
    if isinstance(getattr(head, "bias", None), torch.Tensor):  # a zero bias would hide a dropped bias
        torch.nn.init.normal_(head.bias, std=0.1)
    return model, inputs


def model_types():
    """Every name that `build` takes. A few describe no stand-alone language model, and fail to build or run."""
    return [*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *(f"vlm:{name}" for name in VLMS)]
