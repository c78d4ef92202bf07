"""Find and load dictionaries in a directory, a run or a Hub repository."""

import re
from dataclasses import asdict
from pathlib import Path

import torch

from ..config.parser import parse_config
from ..errors import UserError, get_first_line, make_unknown_name_error
from ..storage.files import CACHE_MANIFEST
from ..storage.run_directory import SPEC_NAME, RunDirectory
from ..text.provenance import TrainingCorpusInfo
from .backend import create_verified_kernels
from .lazy import LazyDictionary
from .module import Dictionary
from .serialization import IMPORT_ADVICE, read_spec

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
WEIGHTS_PATTERN = f"weights-{'[0-9]' * 8}.safetensors"


def _download_dictionaries(source: str) -> Path:
    """Download owner/name or owner/name/directory. Download nothing if it has no weights in dictlearn's format."""
    from huggingface_hub import snapshot_download

    owner, name, *subdirectories = source.split("/")

    def download_files(*patterns: str) -> Path:
        allowed = ["/".join([*subdirectories, f"*{pattern}"]) for pattern in patterns]
        try:
            return Path(snapshot_download(f"{owner}/{name}", allow_patterns=allowed), *subdirectories)
        except Exception as error:  # the Hub client propagates the exceptions of its HTTP library
            reason = get_first_line(error)
            raise UserError(f"{source} is neither a directory nor a readable Hub repository: {reason}") from None

    if not any(download_files(WEIGHTS_PATTERN).rglob(WEIGHTS_PATTERN)):
        raise UserError(f"{source} contains no dictionary; {IMPORT_ADVICE}")
    return download_files(WEIGHTS_PATTERN, ".json", ".yaml")


def resolve_source(source: str | Path) -> Path:
    """Return the local directory `source`, or download it from the Hub."""
    path = Path(source).expanduser()
    if path.is_dir():
        return path
    if run := RunDirectory.find_containing(path):
        run.raise_if_diverged({path.name: run.read_summary().get(path.name, {})})
    if isinstance(source, Path) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)+", source) or Path(path.parts[0]).exists():
        raise UserError(f"there is no directory {source}")
    return _download_dictionaries(source)


def find_dictionaries(source: str | Path) -> dict[str, Path]:
    """Return the directory of each dictionary at `source` by name, in ascending order of feature count."""
    directory = resolve_source(source)
    if (directory / SPEC_NAME).exists():
        return {directory.resolve().name: directory}
    if not (paths := RunDirectory(directory).list_dictionaries()):
        raise UserError(f"{source} contains no dictionary; {IMPORT_ADVICE}")
    return dict(sorted(paths.items(), key=lambda item: (read_spec(item[1]).features, item[0])))


def find_dictionary(source: str | Path) -> Path:
    """Return the directory of the only dictionary at `source`. Raise UserError if there are several."""
    paths = list(find_dictionaries(source).values())
    if len(paths) > 1:
        raise UserError(f"{source} contains several dictionaries; specify one of {', '.join(map(str, paths))}")
    return paths[0]


def get_training_corpora(directory: Path) -> tuple[TrainingCorpusInfo, ...]:
    """Return a dictionary's training corpora. Format 1 omits them, so the run's or cache's config is read instead."""
    if (corpora := read_spec(directory).corpora) or not (run := RunDirectory.find_containing(directory)):
        return tuple(corpus.relocate(directory) for corpus in corpora)
    data = parse_config(run.config_file).data
    if Path(data.source, CACHE_MANIFEST).exists():
        data = parse_config(Path(data.source, "config.yaml")).data
    return (TrainingCorpusInfo(asdict(data)),)


def find_device(device: str | torch.device) -> torch.device:
    """Resolve `device` and check that it is usable. "auto" selects CUDA if it is available, else the CPU."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"cannot use the device {str(device)!r}: {get_first_line(error)}") from None


def load(
    source: str | Path,
    device: str | torch.device = "cpu",
    dtype: str | torch.dtype = "float32",
    lazy: bool = False,
    backend: str = "auto",
) -> Dictionary:
    """Load a dictionary from a directory or a Hub repository. Loading never runs code from the files.

    Args:
        source: A dictionary directory, a run directory with exactly one dictionary, or a Hub path of the form
            "owner/name" or "owner/name/directory". For an unfinished run, the latest checkpoint is loaded.
        device: The torch device of the weights. "auto" selects CUDA if it is available.
        dtype: The storage type of `w_enc` and `w_dec`: float32, bfloat16 or float16. Arithmetic is always float32.
        lazy: If True, encoder and decoder matrices are read from disk one at a time when they are used, so the
            dictionary may be larger than memory. Accessing `w_enc`, `w_dec`, the parameters or the state dict, or
            calling `forward`, loads all of them.
        backend: The kernel back end: "auto", "cpu", "triton", "dense" or "reference". "auto" selects it by device.

    Returns:
        The dictionary, on `device`.

    Raises:
        UserError: If `source` contains no dictionary or several, a file is corrupt, or an option is invalid.
    """
    dtype_name = str(dtype).removeprefix("torch.")
    if dtype_name not in DTYPES:
        raise make_unknown_name_error("dtype", dtype_name, DTYPES)
    torch_device = find_device(device)
    dictionary = LazyDictionary(find_dictionary(source), torch_device, DTYPES[dtype_name])
    if backend != "auto":
        dictionary.kernels = create_verified_kernels(torch_device, backend)
    return dictionary if lazy else dictionary.materialize()
