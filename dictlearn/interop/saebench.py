"""An adapter with which SAEBench scores an autoencoder that `dictlearn export --format saelens` wrote.

SAEBench's requirements conflict with dictlearn's, so this module runs in SAEBench's environment. It imports nothing
from dictlearn that needs a dependency.
"""

from pathlib import Path

import torch
from sae_bench.custom_saes.base_sae import BaseSAE
from sae_lens import SAE
from torch import Tensor, nn

from ..errors import UserError


class SAEBenchAdapter(BaseSAE):
    """An exported autoencoder, with the unit-norm decoder vectors that SAEBench requires.

    Each activation is multiplied by its decoder's original norm, after the activation function. Folding the norms into
    the encoder instead would change which features TopK selects.

    Args:
        directory: The export of a single layer, or one layer_N directory of the export of several.
    """

    def __init__(self, directory: str | Path, device: str = "cpu", dtype: torch.dtype = torch.float32) -> None:
        if not Path(directory, "cfg.json").is_file():
            raise UserError(f"{directory} has no cfg.json; expected one layer of `dictlearn export --format saelens`")
        sae = SAE.load_from_disk(directory)
        architecture, metadata = sae.cfg.architecture(), sae.cfg.metadata
        if architecture not in ("jumprelu", "topk") or sae.cfg.apply_b_dec_to_input:
            raise UserError(f"{directory} contains a {architecture}; expected an autoencoder that dictlearn exported")
        if metadata.hook_name.endswith("hook_z"):
            raise UserError(f"{directory} reads {metadata.hook_name}; expected a hook point without a head dimension")
        if not metadata.model_name:
            raise UserError(f"{directory} records no model, which SAEBench needs")
        layer = int(metadata.hook_name.split(".")[1])
        super().__init__(
            sae.cfg.d_in, sae.cfg.d_sae, metadata.model_name, layer, torch.device(device), dtype, metadata.hook_name
        )
        self.cfg.architecture, self.cfg.context_size = architecture, metadata.context_size
        self.cfg.prepend_bos = metadata.prepend_bos is not False
        self.cfg.model_from_pretrained_kwargs = metadata.model_from_pretrained_kwargs

        decoder = sae.W_dec.detach()
        norms = decoder.norm(dim=1)
        unit_decoder = nn.functional.normalize(torch.where(norms[:, None] > 0, decoder, 1.0))
        self.load_state_dict({"W_enc": sae.W_enc, "b_enc": sae.b_enc, "W_dec": unit_decoder, "b_dec": sae.b_dec})
        self.top_k = sae.cfg.k if architecture == "topk" else None
        self.register_buffer("threshold", torch.zeros_like(norms) if self.top_k else sae.threshold.detach())
        self.register_buffer("decoder_norms", norms)
        self.to(device=device, dtype=dtype)

    def encode(self, x: Tensor) -> Tensor:
        """Return the dense feature activations, [..., features], of raw activations `x`, [..., d_model]."""
        pre = x.to(self.W_enc) @ self.W_enc + self.b_enc
        if self.top_k:
            values, indices = pre.topk(self.top_k)
            pre = torch.zeros_like(pre).scatter(-1, indices, values)
        return pre * (pre > self.threshold) * self.decoder_norms

    def decode(self, feature_acts: Tensor) -> Tensor:
        return feature_acts.to(self.W_dec) @ self.W_dec + self.b_dec

    def forward(self, x: Tensor) -> Tensor:
        return self.decode(self.encode(x))
