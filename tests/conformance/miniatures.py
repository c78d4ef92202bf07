"""A tiny random model of any causal architecture in transformers, with each of its layer types."""

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from support import perturb_vectors

MODEL_TYPES = sorted([*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, "mistral3"])
MAX_PARAMETERS, BLOCK_COUNT = 30_000_000, 6
SIZES = {
    600: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    512: "max_position_embeddings n_positions max_seq_len",
    64: "intermediate_size intermediate_size_mlp ffn_dim n_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size d_ff "
    "dff dense_intermediate_size dim_ff d_inner",
    32: "hidden_size n_embd d_model emb_dim word_embed_proj_dim embedding_size lru_width attention_hidden_size "
    "projection_dim out_hidden_size",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "kv_lora_rank q_lora_rank moe_shared_expert_intermediate_size mamba_d_head mamba_head_dim mamba_chunk_size "
    "chunk_size",
    8: "head_dim global_head_dim linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input v_head_dim "
    "sliding_window attention_chunk_size window_size attention_window_size state_size mamba_d_state kv_channels d_head "
    "dim_head swa_head_dim",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts linear_num_value_heads qk_rope_head_dim "
    "qk_nope_head_dim rotary_dim laurel_rank mamba_n_heads mamba_num_heads",
    2: "num_key_value_heads num_experts_per_tok linear_num_key_heads moe_topk moe_k",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace depth encoder_layers",
    BLOCK_COUNT: "num_hidden_layers n_layer n_layers num_layers decoder_layers",
}
DEFAULTS = {name: size for size, names in SIZES.items() for name in names.split()}
DEFAULTS |= {
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
    "initializer_range": 0.2,
    "num_kv_shared_layers": 0,
}
HYBRID = {"layer_types": ["conv", "full_attention"] * 3}
OVERRIDES = {  # What the default config of an architecture lacks, or derives in another way.
    "lfm2": HYBRID,
    "lfm2_moe": HYBRID,
    "gemma3n_text": {"activation_sparsity_pattern": [0.0] * BLOCK_COUNT},
    "gpt_neo": {"attention_types": [[["global", "local"], 3]]},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 64},
    "kimi_linear": {"num_experts_per_token": 2},
    "reformer": {"is_decoder": True},
    "zaya": {"num_experts_per_tok": 1},
    "mamba2": {"num_heads": 8},
}


def shrink_settings(config):
    """Return constructor arguments for a small version of `config`. Per-layer lists are derived again."""
    values, settings = config.to_dict(), {}
    for name, value in values.items():
        if isinstance(
            child := getattr(config, name, None) if name.endswith("config") else None, transformers.PreTrainedConfig
        ):
            settings[name] = {"model_type": child.model_type} | shrink_settings(child)
        elif name in DEFAULTS and (value is not None or name.endswith("_heads") or name == "head_dim"):
            settings[name] = DEFAULTS[name]
    if "kv_lora_rank" in values:  # Latent attention has one key for each query head.
        settings |= {"num_key_value_heads": 4} | ({"head_dim": 4} if "head_dim" in values else {})
    return settings | OVERRIDES.get(config.model_type, {})


def create_miniature(model_type):
    """Return the model. Raise any error if the architecture does not run at this size."""
    config = transformers.AutoConfig.for_model(
        model_type, **shrink_settings(transformers.AutoConfig.for_model(model_type))
    )
    is_causal = model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    auto_class = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        assert auto_class.from_config(config).num_parameters() < MAX_PARAMETERS, "too large"
    torch.manual_seed(0)
    model = perturb_vectors(auto_class.from_config(config, dtype=torch.float32)).eval()
    with torch.no_grad():
        assert model(input_ids=torch.arange(2, 22)[None], use_cache=False).logits.isfinite().all(), "not finite"
    return model
