"""Fingerprints, which tie a saved result to the weights that it describes. It does not import torch."""


class Fingerprint(str):
    """The hex hash that identifies a dictionary's weights. Compare fingerprints with `is_same_dictionary`.

    Attributes:
        legacy: The hash of the biases alone, which results stored before weights files had digests. It is None unless
            the weights are unchanged since they were read from such a file.
    """

    legacy: str | None

    def __new__(cls, value: str, legacy: str | None = None) -> "Fingerprint":
        fingerprint = super().__new__(cls, value)
        fingerprint.legacy = legacy
        return fingerprint


def get_legacy_fingerprint(fingerprint: str | None) -> str | None:
    return fingerprint.legacy if isinstance(fingerprint, Fingerprint) else None


def is_same_dictionary(first: str | None, second: str | None) -> bool:
    """Return whether two fingerprints, of which one may be a legacy fingerprint, identify the same weights."""
    if first is None or second is None:
        return False
    return first in (second, get_legacy_fingerprint(second)) or second == get_legacy_fingerprint(first)
