"""The table of block layouts. A block uses the first layout whose branches sum to its output.

resid_mid = resid_pre + attn_out        in a parallel block, resid_mid = resid_pre
mlp_in    = norm(resid_mid)
resid     = resid_pre + attn_out + mlp_out       Gemma 4 adds a per-layer embedding, and scales the sum

`HookPointResolver` performs the matching.
"""

from typing import NamedTuple

OUTPUT_PROJECTION_NAMES = "o_proj", "dense", "c_proj", "out_proj"  # Names of the attention output projection.


class Architecture(NamedTuple):
    """Paths of the submodules of a block. The defaults are Llama's."""

    families: str  # Examples only: a layout matches any block that it describes.
    attention: str = "self_attn"
    attention_norm: str | None = "input_layernorm"  # The norm before attention.
    attention_out: str = ""  # The module whose output the block adds, if it is not `attention`.
    mlp_norm: str | None = "post_attention_layernorm"  # The norm before the MLP.
    mlp: str = "mlp"  # The module whose input is mlp_in.
    mlp_out: str = "mlp"  # The module whose output the block adds.
    parallel: bool = False  # If true, the MLP input excludes this block's attention output.
    extra_out: str = ""  # A module whose output the block adds after the MLP's.

    @property
    def attention_output_path(self) -> str:
        return self.attention_out or self.attention

    @property
    def mlp_post_norm(self) -> str | None:
        return self.mlp_out if "norm" in self.mlp_out else None

    @property
    def paths(self) -> set[str]:
        paths = self.attention, self.attention_norm, self.attention_out, self.mlp_norm, self.mlp, self.mlp_out
        return {path for path in (*paths, self.extra_out) if path}


_GEMMA_2 = Architecture(
    "Gemma 2 and 3",
    attention_out="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_out="post_feedforward_layernorm",
)
_LFM2 = Architecture(
    "LFM2", attention_norm="operator_norm", mlp_norm="ffn_norm", mlp="feed_forward", mlp_out="feed_forward"
)

ARCHITECTURES = (
    _GEMMA_2,
    _GEMMA_2._replace(families="Gemma 4", extra_out="post_per_layer_input_norm"),
    _LFM2,
    _LFM2._replace(attention="conv"),
    Architecture("Llama 4", mlp="feed_forward", mlp_out="feed_forward"),
    Architecture("GLM-4", attention_out="post_self_attn_layernorm", mlp_out="post_mlp_layernorm"),
    Architecture(
        "OLMo 2 and 3, EXAONE 4",
        attention_norm=None,
        attention_out="post_attention_layernorm",
        mlp_norm=None,
        mlp_out="post_feedforward_layernorm",
    ),
    Architecture("Llama, Mistral, Mixtral, Qwen, Gemma, Granite, OLMo, Phi-3, gpt-oss"),
    Architecture("Qwen3-Next, Qwen3.5", attention="linear_attn"),
    Architecture("Phi, Cohere", mlp_norm="input_layernorm", parallel=True),
    Architecture("GPT-2, GPT-Neo", attention="attn", attention_norm="ln_1", mlp_norm="ln_2"),
    Architecture("GPT-J", attention="attn", attention_norm="ln_1", mlp_norm="ln_1", parallel=True),
    Architecture("Pythia", attention="attention", parallel=True),
    Architecture("GPT-NeoX", attention="attention"),
    Architecture("Falcon-7B", attention="self_attention", mlp_norm="input_layernorm", parallel=True),
    Architecture("Falcon-40B", attention="self_attention", attention_norm="ln_attn", mlp_norm="ln_mlp", parallel=True),
    Architecture("Falcon-RW", attention="self_attention"),
    # BLOOM's attention and MLP add the residual internally, so their last linear layers provide the branch outputs.
    Architecture(
        "BLOOM", attention="self_attention", attention_out="self_attention.dense", mlp_out="mlp.dense_4h_to_h"
    ),
    Architecture("OPT", attention_norm="self_attn_layer_norm", mlp_norm="final_layer_norm", mlp="fc1", mlp_out="fc2"),
)
