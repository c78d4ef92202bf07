"""Run all geometry measurements on one model."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from dictlearn import LanguageModel, UserError
from dictlearn.cli import ProgressBar, report_wait
from dictlearn.stats.intervals import Estimate
from dictlearn.toolkit import HookPoint

from ..data.activation_store import ActivationStore, read_splits
from ..data.splits import Splits
from ..data.tasks import Task
from ..data.variables import Axis
from ..sections import Section, merge_fields
from ..stats.effects import InterventionEvaluator
from ..stats.means import get_cumulative_share
from ..stats.patching import PatchEvidence
from ..stats.readout import EMBEDDING_SITE, LinearProbeScores, compute_mean_curves, find_levels, run_linear_probes
from .interventions import PatchingResult, SubspaceAblation, ablate_subspace, patch_means, patch_subspace
from .overlay import FamilyOverlay, OverlayProjection, project_family
from .shapes import ManifoldShape, measure_shape

if TYPE_CHECKING:
    from pandas import DataFrame

COMMON_KEYS = "model", "text", "tokens"
MIN_TOKENS = 2500  # per task and split


class GeometryExperiment(NamedTuple):
    """A further measurement, on the two splits of `task`."""

    task: Task
    # Also takes the blocks that are probed, and the results so far for the task's variables.
    run: Callable[[LanguageModel, Sequence[ActivationStore], Sequence[int], Mapping[str, "VariableGeometry"]], Section]


class VariableGeometry(NamedTuple):
    """All geometry results for one variable."""

    variable: Axis
    linear: LinearProbeScores
    shape: ManifoldShape
    ablation: SubspaceAblation
    patching: PatchingResult
    patched: PatchEvidence | None  # The families' patching test, on the ablated subspace.
    overlay: OverlayProjection | None
    baseline: dict[str, Estimate]  # The unmodified model's value of each of the behaviour's metrics.
    family_verdict: str


class Geometry(NamedTuple):
    """The results of the geometry study of one model."""

    model: str
    text: str
    tokens: int
    variables: dict[str, VariableGeometry]
    sections: dict[str, Section]  # By experiment.

    def __repr__(self) -> str:
        return f"Geometry({self.model}, {self.tokens:,} tokens: {', '.join(self.variables)})"

    def table(self) -> "DataFrame":
        """Return a summary with one row per variable."""
        from pandas import DataFrame

        rows = [
            {
                "variable": name,
                "layer": result.shape.layer,
                "best_r2": result.linear.r2[result.linear.layer],
                "shuffled_r2": result.linear.shuffled[result.linear.layer],
                "in_6_components": get_cumulative_share(result.shape.manifold.explained, 6),
                "coding": result.shape.coding.kind,
                "rings": result.shape.manifold.ringing and result.shape.manifold.ringing.rings,
                "metric": result.ablation.subspace.loss_title,
                "ablated_loss": result.ablation.subspace.loss.value,
                "random_loss": result.ablation.random.loss.value,
                "confirmed": result.ablation.confirmed,
            }
            for name, result in self.variables.items()
        ]
        return DataFrame(rows)

    def to_json(self) -> dict[str, Any]:
        """Return the contents of geometry.json. Each variable's results are at the top level, under its name."""
        by_variable = {
            name: {
                "kind": result.variable.kind,
                "value_names": [*map(result.variable.format_value, result.shape.manifold.values)],
                **result.linear._asdict(),
                **result.shape._asdict(),
                "baseline": result.baseline,
                "ablation": result.ablation._asdict() | {"confirmed": result.ablation.confirmed},
                "patching": result.patching,
                "patched": result.patched,
                "overlay": result.overlay,
            }
            for name, result in self.variables.items()
        }
        common = {key: getattr(self, key) for key in COMMON_KEYS}
        return by_variable | common | merge_fields(self.sections.values())


def measure_variable(
    variable: Axis,
    splits: Sequence[ActivationStore],
    layers: Sequence[int],
    evaluator: InterventionEvaluator,
    family: FamilyOverlay | None,
) -> VariableGeometry:
    """Probe `variable` at each of `layers`, then measure and intervene on its manifold at the selected layer."""
    value_count, min_values = len(find_levels(variable, splits).values), min(3, len(variable.edges))
    if value_count < min_values:
        raise UserError(
            f"too few tokens have the label {variable.label!r}: expected at least {min_values} values that are "
            f"frequent in both splits, got {value_count}; increase --tokens or pass more --text"
        )
    linear = run_linear_probes(variable, splits, layers)
    site = HookPoint(linear.layer)
    values, means, _ = compute_mean_curves(variable, splits, site)
    centre = splits[0].get_activations(site, splits[0].find_rows("token")).mean(0).numpy()
    return VariableGeometry(
        variable=variable,
        linear=linear,
        shape=measure_shape(variable, splits, layers, linear.layer),
        ablation=ablate_subspace(evaluator, site, means, centre, variable.rank),
        patching=patch_means(evaluator.model, site, variable, splits[1], values, means),
        patched=patch_subspace(evaluator.model, site, variable, splits[1], values, means),
        overlay=project_family(variable, splits, layers, family) if family else None,
        baseline=evaluator.baseline,
        family_verdict=family.verdict if family else "",
    )


def measure_variables(
    model: LanguageModel,
    prose: Splits,
    code: Splits | None,
    variables: Mapping[str, Axis],
    experiments: Mapping[str, GeometryExperiment],
    layers: Sequence[int],
    token_count: int,
    families: Mapping[str, FamilyOverlay],
) -> Geometry:
    """Measure the manifold of each variable, and run `experiments`.

    Args:
        code: The source-code passages, for tasks that read code.
        token_count: Token budget, divided among the variables' tasks and then between two splits.
        families: Feature families to overlay, keyed by variable name.
    """
    sites = [EMBEDDING_SITE, *map(HookPoint, layers)]
    tasks = dict.fromkeys(
        [variable.task for variable in variables.values()] + [task for task, _ in experiments.values()]
    )
    results: dict[str, VariableGeometry] = {}
    tokens_read, sections = 0, {}
    for task in tasks:
        split_tokens = max(token_count * task.share / sum(other.share for other in tasks) / 2, MIN_TOKENS)
        splits = read_splits(model, task, prose, code, sites, split_tokens)
        tokens_read += sum(len(split.document) for split in splits)
        evaluator = None
        task_variables = {name: variable for name, variable in variables.items() if variable.task == task}
        for name, variable in ProgressBar(
            f"Measuring variables of {task.name}", task_variables.items(), unit="variable"
        ):
            behaviour = task.get_behaviour(variable.label)
            if evaluator is None or evaluator.behaviour != behaviour:
                evaluator = InterventionEvaluator(model, splits[1].select_intervention_batches(behaviour), behaviour)
            results[name] = measure_variable(variable, splits, layers, evaluator, families.get(name))
        for name, experiment in experiments.items():
            if experiment.task == task:
                with report_wait(f"Measuring {name.replace('_', ' ')}"):
                    sections[name] = experiment.run(model, splits, layers, results)
    in_order = {name: results[name] for name in variables}
    return Geometry(model.name, prose.name, tokens_read, in_order, sections)
