"""Convert dictionaries to and from other libraries' formats."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path

from ..dictionary.module import Dictionary
from ..errors import UserError
from ..progress import report_wait
from ..storage.outputs import create_output_directory
from . import circuit_tracer, dictionary_learning, gemma_scope, llama_scope, qwen_scope, saelens, sparsify
from .external_files import ExternalFiles
from .hooks import HookNameTranslator
from .layers import ExternalDictionary, ImportOptions, assemble_dictionary

logger = logging.getLogger(__name__)

READERS = {
    "saelens": saelens.read_dictionary,
    "circuit-tracer": circuit_tracer.read_dictionary,
    "gemma-scope": gemma_scope.read_dictionary,
    "sparsify": sparsify.read_dictionary,
    "dictionary-learning": dictionary_learning.read_dictionary,
    "qwen-scope": qwen_scope.read_dictionary,
    "llama-scope": llama_scope.read_dictionary,
}
WRITERS = {"saelens": saelens.write_dictionary, "circuit-tracer": circuit_tracer.write_dictionary}


def export_dictionary(dictionary: Dictionary, format: str, destination: str | Path) -> None:
    """Write `dictionary` to the directory `destination`. `format` is a key of `WRITERS`."""
    with create_output_directory(destination) as directory:
        WRITERS[format](dictionary, directory)


def _resolve_hooks(external: ExternalDictionary, reads: str | None, writes: str | None) -> ExternalDictionary:
    """Merge --reads and --writes with the hook points in the files. Raise UserError on a conflict or a missing one."""
    if reads == "mlp_in" and external.reads_before_gain:
        logger.warning("Gemma Scope 1 transcoders read before the norm's gain, which is mlp_normed.")
        reads = "mlp_normed"
    for flag, requested, recorded in ("reads", reads, external.reads), ("writes", writes, external.writes):
        if requested and recorded and requested != recorded:
            raise UserError(f"--{flag} is {requested}, but this dictionary {flag} {recorded}; omit --{flag}")
        if not requested and not recorded:
            raise UserError(f"--{flag} is required: the files specify no hook point that dictlearn supports")
    return external._replace(reads=reads or external.reads, writes=writes or external.writes)


def import_dictionary(
    source: str | Path,
    format: str,
    model: str,
    destination: str | Path,
    layers: Sequence[int] | None = None,
    reads: str | None = None,
    writes: str | None = None,
    top_k: int | None = None,
    centred: bool | None = None,
    input_scale: float | None = None,
) -> None:
    """Convert another library's dictionary, and write it to the directory `destination` in dictlearn's format.

    Args:
        format: A key of `READERS`.
        model: The Hub id or directory of the model that the dictionary was trained on.
        layers: The blocks to import. If the files record no block indices, the block index of each of their layers.
        reads: The input hook point. Required if the files specify none that dictlearn supports.
        writes: The output hook point, with the same requirement.
        top_k: The k of a TopK dictionary whose files do not record it.
        centred: Whether a SAELens dictionary was trained with `center_writing_weights`, if its files do not record it.
        input_scale: The factor by which a SAELens dictionary's inputs were multiplied, if its files do not record it.
    """
    if format != "saelens" and (centred, input_scale) != (None, None):
        raise UserError(f"--centred, --no-centred and --input-scale apply only to --format saelens; got {format}")
    if input_scale is not None and not 0 < input_scale < math.inf:
        raise UserError(f"--input-scale is {input_scale}; expected a positive number")
    options = ImportOptions(reads, writes, top_k, centred, input_scale, layers)
    model = str(Path(model).resolve()) if Path(model).is_dir() else model
    with create_output_directory(destination) as directory:
        try:
            with report_wait("Reading the configs"):
                external = READERS[format](ExternalFiles(source), HookNameTranslator(model), options)
            if not external.layers:
                raise UserError(f"{source} contains no files in the {format} format")
            if top_k not in (None, external.top_k):
                raise UserError(f"--top-k is {top_k}, but this dictionary has k={external.top_k}; omit --top-k")
            blocks = list(external.blocks or layers or ())
            if len(blocks) != len(external.layers):
                raise UserError(f"the files have {len(external.layers)} layers; pass their block indices with --layers")
            if missing := set(layers or ()) - set(blocks):
                raise UserError(f"--layers includes {min(missing)}, but the files hold blocks {blocks}")
            indices = [index for index, block in enumerate(blocks) if not layers or block in layers]
            external = _resolve_hooks(external, reads, writes)._replace(blocks=blocks)
            assemble_dictionary(external, indices, model, directory)
        except (KeyError, FileNotFoundError) as error:
            raise UserError(f"{source} is not in the {format} format: {error} is missing") from None
