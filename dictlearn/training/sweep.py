"""The dictionaries that one run trains."""

from itertools import product
from typing import NamedTuple

from ..activations.sources import Layout
from ..config.schema import Config
from ..dictionary.activation_functions import get_activation_type
from ..dictionary.spec import DictionarySpec
from ..errors import UserError


class SweepEntry(NamedTuple):
    name: str
    spec: DictionarySpec
    target_l0: float  # The target L0, or 0 if it is to be measured on dictionary.start.
    seed: int


def expand_sweep(config: Config, layout: Layout, world_size: int) -> list[SweepEntry]:
    """Return one entry for each combination of dictionary.features, dictionary.target_l0 and dictionary.seeds."""
    options, entries = config.dictionary, []
    shared_fields = {name: value for name, value in vars(layout).items() if name != "dtype"}
    shared_fields |= {"activation": options.activation, "skip": options.skip}
    for feature_count, target_l0, seed in product(options.features, options.target_l0 or [0.0], options.seeds):
        nesting = tuple(size for size in options.nesting if size < feature_count)
        spec = DictionarySpec(options.kind, features=feature_count, nesting=nesting, **shared_fields)
        if target_l0 > (total_count := spec.group_count * feature_count):
            raise UserError(f"dictionary.target_l0 is {target_l0:g}, above the {total_count} features in all layers")
        if feature_count < world_size:
            raise UserError(f"dictionary.features is {feature_count}, expected at least {world_size} (one per rank)")
        spec = get_activation_type(options.activation).configure_spec(spec, target_l0)
        name = f"{options.kind}-{feature_count}"
        name += f"-l0-{target_l0:g}" * (len(options.target_l0) > 1) + f"-seed{seed}" * (len(options.seeds) > 1)
        entries.append(SweepEntry(name, spec, target_l0, seed))
    return entries
