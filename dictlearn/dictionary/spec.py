"""The specification of a dictionary. Kinds differ only in the sites that they read and write."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, fields
from typing import Any, NamedTuple

from dictlearn_kernels import LayerConnectivity

from ..config.schema import ModelConfig
from ..errors import UserError
from ..model.fingerprint import ModelFingerprint
from ..model.sites import HookPoint
from ..text.provenance import TrainingCorpusInfo


class KindLayout(NamedTuple):
    """The default hook points and the decoder connectivity of a dictionary kind."""

    reads: str
    writes: str
    scope: str  # a group writes to "own": its layer; "later": later layers too; "all": every site, and reads them all


KINDS = {
    "sae": KindLayout("resid", "resid", "own"),
    "transcoder": KindLayout("mlp_in", "mlp_out", "own"),
    "clt": KindLayout("mlp_in", "mlp_out", "later"),
    "wcc": KindLayout("resid", "resid", "later"),
    "strict": KindLayout("resid", "resid", "later"),
    "acausal": KindLayout("resid", "resid", "all"),
    "diff": KindLayout("resid", "resid", "all"),
}


def resolve_hook_points(
    kind: str, model: ModelConfig, layers: list[int]
) -> tuple[tuple[HookPoint, ...], tuple[HookPoint, ...]]:
    """Return the input sites and the output sites of a dictionary of `kind` on `layers`."""
    defaults = KINDS[kind]
    reads = model.reads or defaults.reads
    writes = model.writes or (reads if defaults.reads == defaults.writes else defaults.writes)
    if len(layers) > 1 and any("." in hook and "{layer}" not in hook for hook in (reads, writes)):
        raise UserError(f"a module path needs {{layer}} for model.layers={layers}; got {reads!r} and {writes!r}")
    if kind == "strict" and len(layers) < 2:
        raise UserError(f"a strictly causal crosscoder needs at least two model.layers, got {layers}")
    models = (0, 1) if kind == "diff" else (0,)
    read_layers, write_layers = (layers[:-1], layers[1:]) if kind == "strict" else (layers, layers)
    return (
        tuple(HookPoint(layer, reads, model) for model in models for layer in read_layers),
        tuple(HookPoint(layer, writes, model) for model in models for layer in write_layers),
    )


_RECORD_TYPES = {"reads": HookPoint, "writes": HookPoint, "models": ModelFingerprint, "corpora": TrainingCorpusInfo}


@dataclass(frozen=True)
class DictionarySpec:
    """The architecture and provenance of a dictionary, as stored in config.json.

    Features are divided into groups: one group per input site, or a single group for acausal kinds.
    """

    kind: str
    reads: tuple[HookPoint, ...]
    writes: tuple[HookPoint, ...]
    features: int  # feature count per group
    d_in: int
    d_out: int
    activation: str = "jumprelu"  # a key of `ACTIVATION_FUNCTIONS`
    top_k: int | None = None  # active features per token and group, for the activation "topk"
    skip: bool = False
    models: tuple[ModelFingerprint, ...] = ()
    context: int = 256  # tokens in a training sequence
    corpora: tuple[TrainingCorpusInfo, ...] = field(default=(), compare=False)  # all training corpora, oldest first
    centred: bool = False  # whether each token's mean is subtracted from the targets, as TransformerLens can do
    nesting: tuple[int, ...] = ()  # ascending feature counts of the prefixes that are trained to reconstruct alone

    def __post_init__(self) -> None:
        if self.nesting and self.nesting[-1] >= self.features:
            raise UserError(
                f"dictionary.nesting has {self.nesting[-1]}, expected below dictionary.features ({self.features})"
            )
        if self.skip and self.kind not in ("transcoder", "clt"):
            raise UserError(f"dictionary.skip requires dictionary.kind transcoder or clt, not {self.kind}")

    @property
    def group_count(self) -> int:
        return 1 if KINDS[self.kind].scope == "all" else len(self.reads)

    @property
    def group_width(self) -> int:
        """The input width of one group's encoder."""
        return self.d_in * len(self.reads) // self.group_count

    @property
    def encoder(self) -> LayerConnectivity:
        return LayerConnectivity.create_diagonal(self.group_count)

    @property
    def decoder(self) -> LayerConnectivity:
        if KINDS[self.kind].scope == "own":
            return self.encoder
        return LayerConnectivity(tuple(range(group, len(self.writes)) for group in range(self.group_count)))

    @property
    def sites(self) -> tuple[HookPoint, ...]:
        """The distinct input and output sites."""
        return tuple(dict.fromkeys(self.reads + self.writes))

    @property
    def feature_layers(self) -> list[int]:
        """The index of the last transformer block that each group reads."""
        return [site.layer for site in self.reads[-self.group_count :]]

    def get_input_sites(self, group: int) -> tuple[HookPoint, ...]:
        return self.reads if self.group_count == 1 else self.reads[group : group + 1]

    def get_matrix_index(self, group: int, slot: int) -> int:
        """Return the index in `w_dec` of the matrix from `group` to the site `writes[slot]`."""
        return self.decoder.get_matrix_slice(group).start + slot - self.decoder.spans[group].start

    def get_intervention_slots(self, group: int, model: int = 0) -> range:
        """Return the indices in `writes` at which an intervention on a feature of `group` is applied to the model.

        The residual stream propagates a change to later layers, so there it is applied once: at the first output site,
        or for an acausal feature at the last input site. For other hook points it is applied at every output site.
        `model` is 1 for the second model of a diff.
        """
        span = self.decoder.spans[group]
        if KINDS[self.kind].scope == "all":
            last = max(slot for slot in span if self.writes[slot].model == model)
            return range(last, last + 1)
        return span[:1] if self.writes[0].is_stream else span

    def to_json(self) -> dict[str, Any]:
        records = {key: [item._asdict() for item in getattr(self, key)] for key in _RECORD_TYPES}
        return asdict(self) | records

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> DictionarySpec:
        activation = "topk" if saved["top_k"] else "jumprelu"
        saved = {"activation": activation, "corpora": [], "centred": False, "nesting": []} | saved  # for older formats
        values: dict[str, Any] = {spec_field.name: saved[spec_field.name] for spec_field in fields(cls)}
        values["nesting"] = tuple(values["nesting"])
        for key, item_type in _RECORD_TYPES.items():
            values[key] = tuple(item_type(**item) for item in values[key])
        return cls(**values)
