"""Feature identifiers, and their conversion to and from flat indices over [layers·features]."""

from __future__ import annotations

from operator import index as as_integer
from typing import NamedTuple

from ..dictionary.spec import DictionarySpec
from ..errors import UserError


class Feature(NamedTuple):
    """A feature identifier. It equals the tuple (block, index) and is formatted as block/index."""

    layer: int  # the last block that its encoder reads
    index: int  # type: ignore[assignment]

    def __str__(self) -> str:
        return f"{self.layer}/{self.index}"

    def __repr__(self) -> str:
        return f"({self.layer}, {self.index})"

    @classmethod
    def from_flat_index(cls, spec: DictionarySpec, column: int) -> Feature:
        """Return the feature at the flat index `column` of [layers·features]."""
        group, index = divmod(int(column), spec.features)
        return cls(spec.feature_layers[group], index)

    @classmethod
    def parse(cls, spec: DictionarySpec, feature: FeatureLike) -> Feature:
        """Parse a (block, index) pair or a "block/index" string. Raise UserError if `spec` has no such feature."""
        try:
            layer, index = map(int, feature.split("/")) if isinstance(feature, str) else map(as_integer, feature)
        except (TypeError, ValueError):
            raise UserError(f"{feature!r} is not a feature; expected (block, index), such as (3, 990)") from None
        if layer not in spec.feature_layers or not 0 <= index < spec.features:
            raise UserError(
                f"no feature {(layer, index)}: expected layer in {spec.feature_layers}, 0 <= index < {spec.features}"
            )
        return cls(layer, index)

    def get_group_index(self, spec: DictionarySpec) -> int:
        """Return the index of this feature's layer in `spec.feature_layers`."""
        return spec.feature_layers.index(self.layer)

    def to_flat_index(self, spec: DictionarySpec) -> int:
        """Return this feature's flat index in [layers·features]."""
        return self.get_group_index(spec) * spec.features + self.index


FeatureLike = tuple[int, int] | str
