from types import SimpleNamespace

import numpy as np
import pytest
import torch

from analysis.data.activation_store import ActivationStore
from analysis.data.labelling import generate_batches
from analysis.heads.ranking import ablate_heads, build_contrasts, compute_label_variance
from analysis.heads.report import _format_verdict
from analysis.line_breaking import illusions
from analysis.line_breaking.head_circuits import compute_alignment, measure_tiling, measure_twists
from analysis.line_breaking.heads import BOUNDARY_TERMS, COUNTING_TERMS
from analysis.line_breaking.pivots import build_pivot_tables, compute_circuit_errors, rank_keys
from analysis.stats.effects import InterventionEvaluator
from analysis.tasks import WRAPPED
from dictlearn import LanguageModel, UserError
from dictlearn.model.attention import AttentionDecomposition, Head, verify_decomposition
from support import make_passages, perturb_vectors, read_prose, tiny_model, tiny_tokenizer


@pytest.mark.parametrize(
    "layout",
    ["gpt_neox", "gpt2", "bloom", "opt", "llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "pythia"],
)
def test_decompositions_and_pivot_circuits_match_model(layout, pythia):
    model = pythia if layout == "pythia" else LanguageModel(perturb_vectors(tiny_model(layout)), tiny_tokenizer())
    blocks = [AttentionDecomposition(model, layer) for layer in range(len(model.blocks))]
    errors = verify_decomposition(blocks, model.tokens.encode_ids(read_prose()[0])[:60]) | compute_circuit_errors(
        blocks[0], torch.arange(20, 40), head=1
    )
    assert len(errors) == 4 and max(errors.values()) < 1e-4


def test_verify_rejects_mismatched_decomposition(tiny):
    blocks = [AttentionDecomposition(tiny, layer) for layer in range(3)]
    blocks[1].weights["q"][0] *= 1.01
    with pytest.raises(UserError, match="differs"):
        verify_decomposition(blocks, list(range(30)))


def test_pivot_tables_reject_mismatched_circuits(tiny):
    block = AttentionDecomposition(tiny, 0)
    build_pivot_tables(block, np.arange(20, 40))
    block.w_o[0, 0] *= 1.1
    with pytest.raises(UserError, match="OV circuits"):
        build_pivot_tables(block, np.arange(20, 40))


@pytest.fixture(scope="module")
def split(tiny):
    return ActivationStore(
        tiny, generate_batches(tiny, WRAPPED, make_passages(), 30_000), [AttentionDecomposition(tiny, 1).mixed_site], ""
    )


@pytest.mark.parametrize(("terms", "planted"), [(BOUNDARY_TERMS, 0), (COUNTING_TERMS, 1)])
def test_ranking_finds_planted_head_among_higher_variance_heads(split, terms, planted):
    rows, patterns = build_contrasts(terms, split)
    labels = {name: np.nan_to_num(values[rows], nan=200) for name, values in split.labels.items()}
    signals = [
        labels["characters_remaining"] < 10,
        labels["character_count"] < 12,
        3 * (labels["line_width"] < 60),
        3 * (labels["token"] % 2),
    ]
    torch.manual_seed(0)
    mixed = (torch.from_numpy(np.stack(signals, 1)).float()[..., None] + 0.5 * torch.randn(len(rows), 4, 3)).flatten(1)
    scores = compute_label_variance(mixed, torch.eye(3).expand(4, 3, 3), patterns)
    assert scores.argmax() == planted and scores.topk(2).values[1] < 0.1 * scores.max()


def test_alignment_recovers_planted_offset():
    counts, widths = np.arange(20, 130, 5), np.arange(40, 120, 5)

    def embed_curve(values):
        angles = values[:, None] * np.array([1, 2, 3]) * 2 * np.pi / 110
        return np.c_[np.cos(angles), np.sin(angles)]

    twisted = compute_alignment(embed_curve(counts + 10), embed_curve(widths), counts, widths)
    assert (
        twisted.offset == 10
        and twisted.peak > 0.95
        and compute_alignment(embed_curve(counts), embed_curve(widths), counts, widths).offset == 0
    )


def test_ablate_heads_has_no_effect_for_zero_output_head(tiny, split):
    model = LanguageModel(tiny_model(), tiny.tokenizer)
    model.blocks[1].attention.dense.weight.data[:, 16:24] = 0
    result = ablate_heads(
        InterventionEvaluator(model, split.batches[:1], WRAPPED.behaviour),
        [AttentionDecomposition(model, layer) for layer in range(3)],
        [Head(1, 2)],
        split,
    )
    assert result.change.newline_log_odds.value == 0
    assert all(effect.newline_log_odds.value != 0 and "L1H2" not in name for name, effect in result.controls.items())


def test_rank_keys_puts_planted_skip_trigram_first():
    torch.manual_seed(0)
    qk, ov = 0.1 * torch.randn(50, 50), 0.1 * torch.randn(50, 50)
    qk[7, 3], ov[3, 9] = 5, 5
    qk[20] += 50  # a constant offset on one query's logits must not affect the ranking
    keys, preference = rank_keys(qk, ov, torch.full((50,), 0.02))
    assert keys[0] == 3 and preference[:, 3].argmax() == 7


def test_illusion_prompts_preserve_line_length(tiny):
    pairs, (prompt, *_) = illusions.generate_pairs(), illusions.select_prompts(tiny, read_prose())
    assert len(set(pairs)) == 180 and sum(a == b for a, b in pairs) == 90 and "@@" in pairs
    assert [*map(len, prompt.substitute_word("@@").split("\n"))] == [
        *map(len, prompt.text.split("\n"))
    ] and " @@ " in prompt.substitute_word("@@")


def test_verdict_names_only_confirmed_heads(tiny, split):
    blocks = [AttentionDecomposition(tiny, layer) for layer in range(3)]
    ablation = ablate_heads(
        InterventionEvaluator(tiny, split.batches[:2], WRAPPED.behaviour), blocks, [Head(1, 0)], split
    )
    assert not ablation.confirmed and "none beat their controls" in _format_verdict("Boundary", ablation)
    assert "L1H0" not in _format_verdict("Boundary", ablation) and "L1H0" in _format_verdict(
        "Boundary", ablation._replace(confirmed=True)
    )


@pytest.mark.parametrize("surplus", [0, 1])
def test_ablate_heads_has_verdict_only_with_matched_controls(tiny, split, surplus):
    blocks = [AttentionDecomposition(tiny, layer) for layer in range(3)]
    heads = [Head(1, index) for index in range(blocks[1].head_count // 2 + surplus)]
    ablation = ablate_heads(InterventionEvaluator(tiny, split.batches[:1], WRAPPED.behaviour), blocks, heads, split)
    assert [len(name.split()) for name in ablation.controls] == ([] if surplus else [len(heads)])
    assert (ablation.confirmed is None) == ("no verdict" in _format_verdict("Boundary", ablation)) == bool(surplus)


def test_tiling_recovers_peak_of_each_head(split):
    """Two planted heads write Gaussians centred at 5 and 25 characters remaining, along one direction each."""
    remaining = split.labels["characters_remaining"]
    gaussians = torch.from_numpy(np.nan_to_num(np.exp(-0.5 * ((remaining[:, None] - [5, 25]) / 3) ** 2))).float()
    planted = SimpleNamespace(
        **vars(split), find_rows=split.find_rows, get_activations=lambda site, rows: gaussians[rows]
    )
    block = SimpleNamespace(
        mixed_site=None,
        input_site=None,
        compute_head_output=lambda mixed, head: mixed[:, head, None] * torch.eye(4)[head],
        compute_pattern=lambda x: torch.ones(2, len(x), len(x)) * x.T[:, :, None],
    )
    result = measure_tiling([block], [Head(0, 0), Head(0, 1)], [planted, planted])
    assert result.remaining[result.attention.argmax(1)].tolist() == [5, 25]
    assert result.remaining[np.linalg.norm(result.outputs, axis=2).argmax(1)].tolist() == [5, 25]
    assert result.in_two_components == pytest.approx(1, abs=1e-4)


def test_twists_recover_planted_query_rotation(split):
    """Counts and line lengths lie on one circle, and the planted query projection rotates it by 15 characters."""
    value = np.nan_to_num(
        np.where(np.isfinite(split.labels["line_length"]), split.labels["line_length"], split.labels["character_count"])
    )
    circle = torch.from_numpy(np.exp(1j * value[:, None] * np.arange(1, 9) / 30))
    planted = SimpleNamespace(
        labels=split.labels,
        find_rows=split.find_rows,
        get_activations=lambda site, rows: torch.view_as_real(circle[rows]).flatten(1),
    )

    def project(part, unit, positions):
        rotation = torch.exp(1j * torch.arange(1, 9) * 15 / 30) if part == "q" else 1
        return torch.view_as_real(torch.view_as_complex(unit.unflatten(1, (-1, 2))) * rotation).flatten(1)[None]

    result = measure_twists(SimpleNamespace(input_site=None, normalize_input=lambda x: x, project_qkv=project), planted)
    assert (result.residual.offset, result.heads[0].offset) == (0, 15)
