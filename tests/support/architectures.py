"""Tiny random models of transformers' architectures, and the loss that each gives itself."""

import torch

SIZES = {
    **dict.fromkeys(["hidden_size", "n_embd", "d_model", "word_embed_proj_dim", "lru_width"], 32),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "ffn_dim", "decoder_ffn_dim"], 16),
    **dict.fromkeys(
        ["shared_expert_intermediate_size", "shared_intermediate_size", "intermediate_size_mlp"], 16
    ),
    **dict.fromkeys(["num_hidden_layers", "n_layer", "num_layers", "decoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "n_head", "decoder_attention_heads"], 2),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 4),
    **dict.fromkeys(["num_experts_per_tok", "moe_k", "linear_num_key_heads", "linear_num_value_heads"], 2),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace"], 1),
    **dict.fromkeys(["head_dim", "linear_key_head_dim", "linear_value_head_dim"], 16),
    **dict.fromkeys(["sliding_window", "attention_chunk_size", "state_size", "mamba_d_state"], 4),
    "max_position_embeddings": 64,
    "vocab_size": 264,
    "initializer_range": 0.2,
    "is_decoder": True,
    "output_router_logits": True,
    "router_aux_loss_coef": 0.3,
    "aux_loss_coef": 0.3,
    "bos_token_id": 256,
    "eos_token_id": 257,
    "pad_token_id": 1,
}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_chunk_size": 4}
LINEAR = {"layer_types": ["linear_attention", "full_attention"]}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 16, "qk_nope_head_dim": 8, "v_head_dim": 8}
SPECIAL = {
    "bamba": {**MAMBA, "attn_layer_indices": [1], "z_loss_coefficient": 0.01},
    "deepseek_v3": LATENT,
    "gptj": {"rotary_dim": 8},
    "granitemoehybrid": {**MAMBA, "layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "llama4_text": {"no_rope_layers": [1, 0]},
    "mamba2": {"num_heads": 4, "n_groups": 1, "chunk_size": 4},
    "qwen3_next": LINEAR,
    "qwen3_5_text": LINEAR,
    "qwen3_5_moe_text": LINEAR,
}
USUAL = ["llama", "gpt2", "mistral", "gemma2", "gemma3", "camembert", "mamba", "bamba", "jamba", "mixtral"]
USUAL += ["qwen3_moe", "gpt_oss"]
MORE = """bloom cohere cohere2 data2vec-text deepseek_v3 ernie4_5_moe exaone4 falcon flex_olmo gemma gemma3_text glm4
glm4_moe gpt_bigcode gpt_neox gptj granite granitemoe granitemoehybrid jetmoe lfm2 llama4_text mamba2 minimax
minimax_m2 olmo2 olmo3 olmoe opt phi phi3 phimoe qwen2 qwen2_moe qwen3 qwen3_5_text qwen3_5_moe_text qwen3_next
roberta smollm3 stablelm starcoder2 xglm""".split()  # noqa: SIM905


def tiny_config(family, **options):
    """Without dropout, so that two passes in train mode agree."""
    import transformers

    if family == "gemma3":
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        text = tiny_config("gemma3_text", **options).to_dict()
        vision |= {"image_size": 32, "patch_size": 16}
        return transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    known = transformers.AutoConfig.for_model(family).to_dict()
    dropouts = {key: 0.0 for key, value in known.items() if "drop" in key and isinstance(value, float)}
    sizes = {key: value for key, value in SIZES.items() if key in known}
    return transformers.AutoConfig.for_model(family, **dropouts | sizes | SPECIAL.get(family, {}) | options)


def save_tiny(folder, family, **options):
    import transformers

    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(tiny_config(family, **options)).save_pretrained(folder)
    return str(folder)
