"""The fingerprint of a dictionary. "Vectors" are all tensors except the matrices `w_enc` and `w_dec`."""

import hashlib
import json
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from ..storage.digests import compute_tensors_digest
from ..storage.fingerprints import Fingerprint
from .spec import DictionarySpec

LEGACY_NAMES = "b_enc", "threshold", "b_dec", "input_mean"  # all that a legacy fingerprint covers


class WeightOrigin(NamedTuple):
    """Hashes of a dictionary at the time it was loaded, which tell whether it is still the one in its files."""

    loaded_digest: int | None  # of the matrices in memory; None while they are on disk
    file_digest: int | None  # of the matrices before `dtype` rounded them; None while they are on disk
    legacy_vector_hash: str | None  # None unless the weights were first saved without a digest

    def is_legacy(self, digest: int, vector_hash: str) -> bool:
        """Return whether results with a legacy fingerprint may describe the weights that have these hashes."""
        return self.file_digest in (None, digest) and vector_hash == self.legacy_vector_hash


def _to_bytes(tensor: Tensor) -> bytes:
    return tensor.detach().float().cpu().numpy().tobytes()


def hash_vectors(spec: DictionarySpec, vectors: Mapping[str, Tensor]) -> str:
    """Hash `vectors` and the architecture. Hook names are omitted, because `bind_to_model` may migrate them."""
    layers = [[site.layer for site in sites] for sites in (spec.reads, spec.writes)]
    architecture = [spec.kind, layers, spec.features, spec.d_in, spec.d_out, spec.activation, spec.top_k]
    hasher = hashlib.sha256(json.dumps(architecture).encode())
    for name, tensor in sorted(vectors.items()):
        hasher.update(b"%016x" % compute_tensors_digest({name: tensor}) if tensor.ndim == 3 else _to_bytes(tensor))
    return hasher.hexdigest()


def build_fingerprint(
    spec: DictionarySpec, vectors: Mapping[str, Tensor], digest: int, origin: WeightOrigin | None
) -> Fingerprint:
    """Return the fingerprint of the dictionary that has `vectors`, and matrices with `digest`."""
    if origin and origin.file_digest is not None and digest == origin.loaded_digest:
        digest = origin.file_digest
    vector_hash, legacy = hash_vectors(spec, vectors), None
    if origin and origin.is_legacy(digest, vector_hash):
        legacy = hashlib.sha256(b"".join(_to_bytes(vectors[name]) for name in LEGACY_NAMES)).hexdigest()[:16]
    return Fingerprint(hashlib.sha256(f"{vector_hash}{digest:016x}".encode()).hexdigest()[:32], legacy)
