"""Read unlabelled text with a dictionary, and search its activations for manifolds."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from dictlearn import Features, UserError
from dictlearn.cli import ProgressBar
from dictlearn.toolkit import HeldOutText, TextSources, encode_batch

from ..defaults import MANIFOLD_TOKENS
from .embeddings import compute_centroids
from .groups import Split
from .results import Manifold, ManifoldSearch
from .search import find_groups

MIN_TOKENS = 1000


def _iterate_decoders(features: Features) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the first flat index and the decoders, [features, d_model], of each set of layers that is searched as one.

    Layers that write to a common site are one set. A feature's decoder is summed over the sites that it writes to.
    """
    spec, spans = features.spec, features.spec.decoder.spans
    groups = range(spec.group_count)
    for members in [groups] if set(spans[0]) & set(spans[-1]) else [[group] for group in groups]:
        decoders = np.zeros((len(members), spec.features, spec.d_out), np.float32)
        for sums, group in zip(decoders, members):
            for slot in spans[group]:
                sums += features.dictionary.get_decoder_vectors(group, slot).detach().cpu().numpy()
        yield members[0] * spec.features, decoders.reshape(-1, spec.d_out)


def find_manifolds(
    features: Features, *, text: TextSources = None, tokens: int = MANIFOLD_TOKENS, column: str | None = None
) -> ManifoldSearch:
    """Find groups of features that represent a curve or a sphere, without labels. No result files are written.

    Args:
        features: The dictionary and its model.
        text: Files, directories, globs or datasets; documents that training used are skipped. Defaults to the held-out
            text of the training corpus. Passages are wrapped as they were in training.
        tokens: The approximate maximum number of tokens to read. Half select the groups, and half score them.
        column: The column of `text` that contains the documents.

    Returns:
        A `ManifoldSearch`. `manifolds` lists the `Manifold`s, best first, and `table()` has one row for each.
    """
    if not isinstance(features, Features):
        raise UserError(f"features is {features!r}; expected a dictlearn.Features, such as Features('runs/demo')")
    if not isinstance(tokens, int | np.integer) or tokens < MIN_TOKENS:
        raise UserError(f"tokens is {tokens!r}; expected an integer of at least {MIN_TOKENS:,}")
    model = features.model
    if model.interventions.active:
        raise UserError("manifolds describe the unmodified model; call find_manifolds outside the intervention context")
    held_out = HeldOutText(text, column, features.collection.corpora, model.tokens)
    # A dictionary of wrapped text has features for line structure, which only wrapped text activates.
    if text and held_out.data_config.wrap_share:
        held_out.wraps_as_training = isinstance(next(held_out.sample_documents(tokens), None), str)
    sequences, parts = [], []
    with ProgressBar("Reading text", total=tokens, unit="tok", unit_scale=True) as progress:
        for batch in held_out.sample_batches(min(features.spec.context, model.max_context), tokens):
            sequences += batch
            parts.append(encode_batch(model, {"": features.dictionary}, [item.ids for item in batch]).to_csr_matrix())
            progress.update(min(parts[-1].shape[0], tokens - progress.n))
    acts = sparse.vstack(parts, "csr")
    if acts.shape[0] < MIN_TOKENS or len(sequences) < 2:
        raise UserError(
            f"{held_out.name} has {acts.shape[0]:,} tokens in {len(sequences)} passages; expected at least "
            f"{MIN_TOKENS:,} tokens and 2 passages. Pass more text with --text"
        )
    sequence_indices = np.repeat(np.arange(len(sequences)), [len(sequence.ids) for sequence in sequences])
    held_out_start = int(np.searchsorted(sequence_indices, len(sequences) // 2))

    token_ids, manifolds = np.concatenate([sequence.ids for sequence in sequences]), []
    for offset, decoders in _iterate_decoders(features):
        selected = acts[:, offset : offset + len(decoders)]
        fit_split, held_out_split = Split(selected, token_ids).divide_at(held_out_start)
        groups = find_groups(decoders, fit_split, held_out_split, model.device)
        centroids = compute_centroids(decoders, selected)
        for group in groups:
            shifted = group._replace(columns=group.columns + offset)
            manifolds.append(Manifold.from_group(shifted, features, Split(acts, token_ids), centroids[group.columns]))
    manifolds.sort(key=lambda manifold: -manifold.score)
    pieces = np.array([piece for sequence in sequences for piece in sequence.pieces], object)
    return ManifoldSearch(manifolds, held_out.name, pieces, sequence_indices, held_out_start)
