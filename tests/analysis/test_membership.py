"""Tests of the membership criteria, on planted features over real text with a real tokenizer."""

import numpy as np
import pytest
from scipy import sparse, special

from analysis.data.chunks import ChunkSpool, FeatureChunk
from analysis.data.encoding import build_label_chunks
from analysis.data.labelling import generate_batches
from analysis.data.splits import Passage, split_passages
from analysis.families.covering import find_covering_sets
from analysis.families.description import collect_examples_and_correlations, summarise_members
from analysis.families.membership import apply_exclusions, search_family
from analysis.families.power import estimate_required_tokens, measure_planted_recall
from analysis.families.splitting import FeatureMatcher
from analysis.line_breaking.edge_shift import measure_edge_shifts
from analysis.line_breaking.families import FAMILIES
from analysis.line_breaking.task import NEXT_WORD_LENGTH
from analysis.tasks import TABLES, WRAPPED, where
from dictlearn.config.schema import DataConfig
from dictlearn.text.corpus import open_corpus
from dictlearn.text.provenance import TrainingCorpusInfo
from support import make_effects, read_prose

FAMILY_BY_NAME = {family.name: family for family in FAMILIES}


def get_logit_effect(label, column):
    return make_effects(1, 0)


def eval_rbf(values, centre, width):
    return np.nan_to_num(np.exp(-0.5 * ((values - centre) / width) ** 2))


def to_float(condition):
    return condition.astype(float)


@pytest.fixture(scope="module")
def label_batches(pythia):
    """Return batches of labels for each task and split, without running the model."""
    splits, by_task = (
        split_passages(
            pythia, None, None, [TrainingCorpusInfo.from_corpus(open_corpus("builtin:sotu"), DataConfig())], 100_000
        ),
        {},
    )
    for task in WRAPPED, TABLES:
        for passages, token_count in zip(splits, (60_000, 60_000, 10_000)):
            parts, visited = [], set()
            for batch in generate_batches(pythia, task, passages, token_count * task.share):
                labels = {name: np.concatenate([seq.labels[name] for seq in batch]) for name in batch[0].labels}
                is_first = np.array([token not in visited and not visited.add(token) for token in labels["token"]])
                labels["new_token_length"] = where(is_first, labels["token_length"])
                document = np.repeat(np.arange(len(batch)), [len(seq.tokens.ids) for seq in batch])
                parts.append(
                    (labels, document, np.array([piece for seq in batch for piece in seq.tokens.pieces], object))
                )
            by_task.setdefault(task, []).append(parts)
    return by_task


def plant_features(splits, features, seed=0):
    """Return one spool per split of the activations of `features`, with random gain, dropout and spurious activity."""
    rng = np.random.default_rng(seed)

    def make_chunk(labels, document, pieces):
        values = np.stack([feature(labels, pieces, document, rng) for feature in features], 1)
        values *= rng.lognormal(0, 0.25, values.shape) * (rng.random(values.shape) < 0.85)
        values += rng.random(values.shape) < 0.002
        return FeatureChunk(labels, sparse.csr_array((values * (values > 0.25)).astype(np.float32)), document, pieces)

    return [ChunkSpool(make_chunk(*part) for part in parts) for parts in splits]


def make_tuned(label, centre, width, jitter=0.0):
    return lambda y, *rest: eval_rbf(y[label] + jitter * rest[-1].standard_normal(len(y[label])), centre, width)


def get_margin(y):
    return y["characters_remaining"] - y["next_word_length"]


def restrict_to_newlines(feature):
    return lambda y, *rest: feature(y, *rest) * np.isfinite(y["slack"])


WRAPPED_FEATURES = {
    "character_count": [
        make_tuned("character_count", c, 2 + c / 8, c / 15) for c in (4, 10, 18, 27, 38, 50, 65, 80, 100, 125)
    ]
    + [lambda y, *_: np.nan_to_num(np.clip((y["character_count"] - 40) / 30, 0, 2))],
    "line_width": [
        make_tuned(label, c, 4 + c / 10) for label in ("width_at_newline", "line_length") for c in (25, 50, 80, 120)
    ],
    "boundary": [make_tuned("characters_remaining", c, 2.5 + c / 4, 2) for c in (0, 3, 7, 12, 18, 26)],
    "break_predictor": [
        lambda y, *_: to_float(get_margin(y) < 0),
        lambda y, pieces, doc, rng: to_float(get_margin(y) + rng.normal(0, 1, len(pieces)) < -0.5),
        lambda y, *_: to_float((get_margin(y) < 0) & (y["characters_remaining"] > 2)),
        lambda y, *_: np.nan_to_num(np.clip(2 - get_margin(y), 0, None) / 3),
    ],
    "break_suppressor": [
        lambda y, *_: to_float((get_margin(y) >= 0) & (get_margin(y) <= 2)),
        lambda y, *_: eval_rbf(get_margin(y), 1, 1.2),
    ],
    "token_length": [make_tuned("token_length", c, 1.5) for c in (3, 6, 11)],
    "early_break": [make_tuned("slack", c, 1.5) for c in (0, 4, 9)],
}
DECOYS = [
    *(make_tuned("position", c, w) for c, w in ((10, 6), (40, 10), (120, 30), (230, 20))),
    *(make_tuned("tokens_in_line", c, w) for c, w in ((1, 0.3), (2, 1), (5, 1.5), (10, 2), (20, 4))),
    *(make_tuned("line_width", c, w) for c, w in ((20, 6), (60, 10), (140, 15))),  # on all tokens; confounds count
    *(
        lambda y, pieces, *_, word=word: to_float(pieces == word)
        for word in (" the", " of", ",", "\n", " Government", "the")
    ),
    *(lambda y, pieces, *_, word=word: to_float(np.roll(pieces, -1) == word) for word in (" United", " the")),
    *(
        lambda y, pieces, *_, word=word: to_float((pieces == word) & (y["characters_remaining"] < 6))
        for word in (" the", " of")
    ),
    lambda y, *_: to_float(y["next_word_length"] > 8),
    restrict_to_newlines(make_tuned("position", 60, 30)),
    *(lambda y, _, doc, rng: to_float(rng.random(doc[-1] + 1) < 0.2)[doc] for _ in range(20)),  # topic features
    *(
        lambda y, pieces, doc, rng, rate=rate: to_float(rng.random(len(pieces)) < rate)
        for rate in np.geomspace(1e-3, 0.3, 40)
    ),
]
TABLE_FEATURES = {
    "table_row": [make_tuned("table_row", c, 0.8) for c in (1, 3, 6)],
    "table_column": [make_tuned("table_column", c, 0.7) for c in (1, 3, 5)],
}


def find_members(splits, planted, decoys, seed):
    """Return the detected and the expected (family name, column) pairs, and the search results by family name."""
    features = [feature for group in planted.values() for feature in group] + decoys
    expected = {(name, features.index(feature)) for name, group in planted.items() for feature in group}
    suppressors = {features.index(feature) for feature in planted.get("break_suppressor", ())}
    spools, families = plant_features(splits, features, seed), [FAMILY_BY_NAME[name] for name in planted]
    searches = {
        family.name: search_family(
            family,
            spools,
            [range(len(features))],
            lambda label, column: make_effects(-1 if column in suppressors else 1, 0),
        )
        for family in families
    }
    apply_exclusions(families, searches)
    detected = {
        (name, candidate.column)
        for name, result in searches.items()
        for candidate in result.candidates
        if not candidate.failure
    }
    return detected, expected, searches


@pytest.mark.parametrize("seed", [0, 1])
def test_search_accepts_planted_members_and_rejects_decoys(label_batches, seed):
    detected, expected, searches = find_members(label_batches[WRAPPED], WRAPPED_FEATURES, DECOYS, seed)
    # On newline tokens, a decoy tuned to the width on all tokens is identical to a line-width member.
    width_decoys = {("line_width", len(expected) + index) for index in (9, 10, 11)}
    detected -= width_decoys
    assert len(detected & expected) >= 0.95 * len(detected), detected - expected
    assert len(detected & expected) >= 0.95 * len(expected), expected - detected
    peaks = {candidate.column: candidate.tuning.peak for candidate in searches["character_count"].candidates}
    assert [peaks[index] for index in range(9)] == pytest.approx([4, 10, 18, 27, 38, 50, 65, 80, 100], rel=0.1, abs=3)


def test_search_in_blocks_equals_search_of_all_features(label_batches, monkeypatch):
    def list_results():
        planted = {"break_predictor": WRAPPED_FEATURES["break_predictor"]}
        decoys = [*WRAPPED_FEATURES["boundary"], *DECOYS[::4], lambda y, *_: np.zeros(len(y["token"]))]
        result = find_members(label_batches[WRAPPED], planted, decoys, 0)[2]["break_predictor"]
        return result.tuned_columns, [(item.column, item.failure, round(item.effect, 6)) for item in result.candidates]

    expected = list_results()
    monkeypatch.setattr("analysis.families.membership.BLOCK_SIZE", 12)
    assert list_results() == expected and len(expected[1]) > 4


def sample_token_noise(y, rng_seed, std):
    """Return Gaussian noise, [tokens], that is constant for each token id."""
    return np.random.default_rng(rng_seed).normal(0, std, 60_000)[y["token"].astype(int)]


def sample_features(rng):
    """Sample planted features and decoys with random parameters, none of which were used to calibrate the criteria."""
    planted, decoys = {"break_predictor": [], "break_suppressor": [], "boundary": []}, []
    for _ in range(8):
        offset, tau, noise, weight = (
            rng.uniform(-2, 3),
            rng.uniform(0.3, 2.5),
            rng.uniform(0, 2),
            rng.uniform(0.6, 1.2),
        )
        sigma, centre, seed = rng.uniform(3, 7), rng.uniform(0, 10), rng.integers(1000)

        def compute_overflow(y, rng, weight=weight, noise=noise, offset=offset):
            length = 6 + weight * (y["next_word_length"] + rng.normal(0, noise, len(y["token"])) - 6)
            return length - y["characters_remaining"] + offset

        def compute_field(y, centre=centre, sigma=sigma):
            return eval_rbf(y["characters_remaining"], centre, sigma)

        planted["break_predictor"] += [
            lambda y, pieces, doc, rng, f=compute_overflow, tau=tau: np.nan_to_num(special.expit(f(y, rng) / tau)),
            lambda y, pieces, doc, rng, f=compute_overflow: np.nan_to_num(f(y, rng) + 2).clip(0) / 3,
        ]
        planted["break_suppressor"].append(
            lambda y, *_, peak=centre / 4 + 0.5, tau=tau: eval_rbf(get_margin(y), peak, 0.8 + tau / 2)
        )
        planted["boundary"] += [
            lambda y, *_, f=compute_field, seed=seed: f(y) * np.exp(sample_token_noise(y, seed, 0.5)),
            lambda y, *_, seed=seed, sigma=sigma: (
                np.nan_to_num(2 * sigma + sample_token_noise(y, seed, 2) - y["characters_remaining"]).clip(0) / 5
            ),
        ]
        decoys += [
            lambda y, *_, f=compute_field, min_length=4 + sigma: (
                f(y) * (y["next_word_length"] > min_length)
            ),  # the next word changes the amplitude but not the field
            lambda y, *_, peak=4 + centre: eval_rbf(y["next_word_length"], peak, 2),
        ]
    return planted, decoys


def test_search_generalizes_to_held_out_break_and_boundary_features(label_batches):
    planted, decoys = sample_features(np.random.default_rng(2027))
    detected, expected, _ = find_members(label_batches[WRAPPED], planted, decoys + DECOYS[:25], 3)
    print(
        f"precision {len(detected & expected)}/{len(detected)}, recall {len(detected & expected)}/{len(expected)}",
        detected ^ expected,
    )
    assert len(detected & expected) >= 0.95 * len(detected), detected - expected
    assert len(detected & expected) >= 0.9 * len(expected), expected - detected


def test_edge_shifts_match_theory_for_step_ramp_and_gain(label_batches):
    features = [
        lambda y, *_: to_float(get_margin(y) < 0),
        lambda y, *_: np.nan_to_num(-get_margin(y)).clip(0),
        lambda y, *_: np.nan_to_num(y["next_word_length"]) * eval_rbf(y["characters_remaining"], 0, 5),
    ]
    shifts = measure_edge_shifts(plant_features(label_batches[WRAPPED], features)[0], NEXT_WORD_LENGTH)
    assert shifts.value == pytest.approx([1 / 2, 1 / 3, 0], abs=0.05)


def test_search_rejects_break_predictor_that_copies_earlier_breaks(pythia):
    sentences = [text[:120].rsplit(" ", 1)[0] for text in read_prose()]
    repeated = [Passage(" ".join([text] * 8), index % 30) for index, text in enumerate(sentences)]
    halves = [
        build_label_chunks(WRAPPED, generate_batches(pythia, WRAPPED, repeated[half::2], 40_000)) for half in (0, 1, 1)
    ]
    splits = [[(chunk.labels, chunk.document, chunk.pieces) for chunk in half] for half in halves]
    features = [
        lambda y, *_: to_float(np.isfinite(y["overflow"]) & np.isnan(y["new_overflow"])),
        lambda y, *_: to_float(get_margin(y) < 0),
    ]
    copying_feature, predictor = search_family(
        FAMILY_BY_NAME["break_predictor"], plant_features(splits, features), [range(2)], get_logit_effect
    ).candidates
    assert copying_feature.effect > 0.05 and copying_feature.failure and not predictor.failure


def test_long_word_suppressor_requires_negative_length_logit(label_batches):
    spools = plant_features(
        label_batches[WRAPPED], [make_tuned("characters_remaining", 2, 4)] * 3 + [make_tuned("character_count", 20, 5)]
    )
    slopes = [-0.1, -0.001, 0.1, -0.1]
    result = search_family(
        FAMILY_BY_NAME["long_word_suppressor"],
        spools,
        [range(4)],
        lambda label, column: make_effects(0, slopes[column]),
    )
    assert [candidate.column for candidate in result.candidates if not candidate.failure] == [0]


def test_tokens_needed_restores_planted_recall(pythia, label_batches):
    splits, family = split_passages(pythia, None, None, (), 100_000), FAMILY_BY_NAME["line_width"]

    def make_spools(task, token_count):
        return [
            ChunkSpool(build_label_chunks(task, generate_batches(pythia, task, half, token_count / 2)))
            for half in splits[:2]
        ]

    assert measure_planted_recall(family, make_spools(WRAPPED, 6000), 6000) < 0.5
    required_tokens = estimate_required_tokens([family], 6000, 6000, make_spools)["line_width"]
    assert measure_planted_recall(family, make_spools(WRAPPED, required_tokens), 6000) >= 0.8


@pytest.mark.parametrize("uses_word_length", [True, False])
def test_model_baseline_passes_only_if_it_uses_word_length(label_batches, uses_word_length):
    def add_probability(chunk):
        length = chunk.labels["next_word_length"] if uses_word_length else 6
        probability = special.expit(length - chunk.labels["characters_remaining"])
        return chunk._replace(labels=chunk.labels | {"newline_probability": probability + 0 * chunk.labels["overflow"]})

    baseline = FAMILY_BY_NAME["break_predictor"].measure_baseline(
        [*map(add_probability, plant_features(label_batches[WRAPPED], DECOYS[:1])[1])],
    )
    assert (
        (baseline.failure is None) == (baseline.effect > 0.2) == (baseline.edge_shift.value > 0.3) == uses_word_length
    )


def test_search_assigns_width_scaled_field_to_boundary_family(label_batches):
    """The character count explains much of such a feature, because most of its active tokens are in wide lines."""

    def make_ramp(start):
        return lambda y, *_: np.nan_to_num(np.clip((y["character_count"] - start(y["line_width"])) / 15, 0, 2))

    count_ramp = make_ramp(lambda width: 60)
    planted = {
        "boundary": [make_ramp(lambda width: 0.65 * width), make_ramp(lambda width: 0.8 * width - 5)],
        "character_count": [
            count_ramp,
            lambda y, *rest: count_ramp(y) + 0.3 * eval_rbf(y["characters_remaining"], 0, 5),
        ],
    }
    decoys = [lambda y, *_: to_float(y["characters_remaining"] > 25) + 0.3 * eval_rbf(y["characters_remaining"], 35, 6)]
    detected, expected, _ = find_members(label_batches[WRAPPED], planted, decoys, 0)
    assert detected == expected


def test_search_distinguishes_table_indices_from_position(label_batches):
    detected, expected, _ = find_members(label_batches[TABLES], TABLE_FEATURES, DECOYS[:9], 0)
    assert detected == expected


def test_search_rejects_feature_tuned_only_on_discovery_split(label_batches):
    discovery, _, _ = plant_features(label_batches[WRAPPED], [make_tuned("character_count", 30, 6)])
    for held_out_feature in make_tuned("character_count", 90, 12), DECOYS[-1]:
        (candidate,) = search_family(
            FAMILY_BY_NAME["character_count"],
            [discovery, *plant_features(label_batches[WRAPPED], [held_out_feature])[1:]],
            [range(1)],
            get_logit_effect,
        ).candidates
        assert candidate.failure and candidate.p_value > 0.01


def test_shuffled_null_is_calibrated_on_topic_features(label_batches):
    """Topic features and the width are both constant within a passage, which invalidates a token-level null."""
    spools = plant_features(label_batches[WRAPPED], [DECOYS[30]] * 200)
    result = search_family(
        FAMILY_BY_NAME["line_width"], spools, [range(index, index + 1) for index in range(200)], get_logit_effect
    )
    assert len(result.candidates) == 200
    assert np.mean([candidate.p_value < 0.05 for candidate in result.candidates]) <= 0.08
    assert all(candidate.failure for candidate in result.candidates)


def test_p_values_are_calibrated_with_per_document_tuning(label_batches):
    """The mean tuning over documents is zero, although all passages of one document have the same tuning."""

    def make_per_document_feature(seed):
        slopes = np.random.default_rng(seed).normal(0, 1, (2, 64))
        return lambda y, *_: np.nan_to_num(
            2 + slopes[y["split"][0], y["source"].astype(int)] * (y["character_count"] - 45) / 100
        ).clip(0)

    splits = [
        [
            (labels | {"split": np.full(len(document), min(split_index, 1))}, document, pieces)
            for labels, document, pieces in parts
        ]
        for split_index, parts in enumerate(label_batches[WRAPPED])
    ]
    spools = plant_features(splits, [*map(make_per_document_feature, range(100))])
    result = search_family(
        FAMILY_BY_NAME["character_count"], spools, [range(index, index + 1) for index in range(100)], get_logit_effect
    )
    assert np.mean([candidate.p_value < 0.05 for candidate in result.candidates]) <= 0.08


def test_search_accepts_member_despite_one_long_document(label_batches):
    unbalanced = [
        [(labels | {"source": np.where(labels["source"] < 6, 0, labels["source"])}, *rest) for labels, *rest in parts]
        for parts in label_batches[WRAPPED]
    ]
    spools = plant_features(unbalanced, [make_tuned("character_count", 30, 6)])
    assert (
        not search_family(FAMILY_BY_NAME["character_count"], spools, [range(1)], get_logit_effect, tested=6000)
        .candidates[0]
        .failure
    )


def test_matcher_classifies_each_kind_of_split(label_batches):
    def make_field(low, high, widths=(0, 999)):
        return lambda y, *_: to_float(
            (y["character_count"] >= low)
            & (y["character_count"] < high)
            & (y["line_width"] >= widths[0])
            & (y["line_width"] < widths[1])
        )

    parents = [make_field(1, 7), make_field(10, 25), make_field(30, 45), make_field(70, 100)]
    children = [
        make_field(1, 7),
        make_field(10, 16),
        make_field(16, 25),
        make_field(30, 45, (0, 100)),
        make_field(30, 45, (100, 999)),
    ]
    family, spools = FAMILY_BY_NAME["character_count"], plant_features(label_batches[WRAPPED], parents + children)
    candidates = search_family(family, spools, [range(4), range(4, 9)], get_logit_effect).candidates
    assert [candidate.failure for candidate in candidates] == [None] * 9
    decoders = np.eye(4)[[0, 1, 2, 3, 0, 1, 1, 2, 2]]
    matcher = FeatureMatcher(
        candidates, collect_examples_and_correlations(family, candidates, spools[1]), decoders @ decoders.T
    )
    splits = matcher.find_splits([range(4), range(4, 9)])
    assert [split.kind for split in splits] == ["persists", "finer fields", "by line width", "lost"]
    assert [[match.child for match in split.children] for split in splits] == [[4], [5, 6], [7, 8], []]
    assert matcher.measure_universality({"a": [0, 3], "b": [4]}) == {"a": 0.5, "b": 1.0}

    tunings, directions = [candidate.tuning for candidate in candidates[:4]], np.eye(4)[:, None]
    means = np.nan_to_num(np.array([tuning.mean for tuning in tunings])).T[:, None]
    summary = summarise_members(candidates[:4], directions, means + 7, np.ones(1))
    assert summary.rebuilt == pytest.approx([1.0]) and summary.widening > 0.9
    assert summary.coverage == pytest.approx(66 / 150, abs=0.05)
    assert summarise_members(candidates[:1], directions[:1], means, np.ones(1)).rebuilt[0] < 0.6


def test_covering_set_selects_precise_features_only():
    rng = np.random.default_rng(0)
    category = rng.integers(0, 10, 4000)
    acts = sparse.csr_array(
        np.stack([category == 0, category < 2, category == 2, category < 9, category == 5], 1).astype(np.float32)
    )
    samples = (
        [(acts[:2000], category[:2000] < 3)],
        [(acts[2000:3000], category[2000:3000] < 3), (acts[3000:], category[3000:] < 3)],
    )
    cover, empty_cover = find_covering_sets(*samples, [range(5), range(3, 5)])
    assert cover.columns == [1, 2]
    assert cover.sensitivity == pytest.approx([2 / 3, 1], abs=0.05) and cover.precision == [1, 1]
    assert empty_cover.columns == []
