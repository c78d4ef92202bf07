"""An activation cache on disk, for training many times without running the model."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..config.parser import flatten_settings, to_yaml
from ..config.schema import OPERATIONAL_SETTINGS, Config
from ..distributed import DistributedContext
from ..errors import UserError
from ..model.fingerprint import ModelFingerprint
from ..model.sites import HookPoint
from ..progress import ProgressBar
from ..storage.files import CACHE_MANIFEST, read_json, sync_path, write_json, write_text
from ..storage.tensor_files import open_tensors, read_verified_tensor, write_tensors
from ..text.corpus import compute_digest
from ..text.provenance import TrainingCorpusInfo
from .sources import ActivationChunk, ActivationSource, Batch, Layout, compute_centre

logger = logging.getLogger(__name__)

# Version 3 records less of its corpus. 2 is also always float32, with one held-out file, and 1 also lacks checksums
# and the weight sketch.
FORMAT_VERSION = 4
PROGRESS_NAME = "progress.json"  # Exists only in an incomplete cache.


def _get_held_out_name(index: int) -> str:
    return f"held-out-{index:06d}" if index else "held-out"


def _write_chunk(path: Path, chunk: ActivationChunk, layout: Layout) -> int:
    """Write one tensor for each site, and one for its centre if `chunk` is centred. Return their checksum."""
    has_sinks = chunk.sink_count > 0
    batch = chunk.select_tokens(np.arange(chunk.token_count)) if has_sinks else chunk.batch
    tensors: dict[str, torch.Tensor] = {}
    for prefix, stacks in ("", batch.tensors), ("centre:", chunk.centre.tensors if chunk.centre else ()):
        for stack, (sites, _) in zip(stacks, layout.stacks):
            tensors |= {f"{prefix}{site}": rows for site, rows in zip(sites, stack)}
    return write_tensors(path, tensors)


def _restore_progress(source: ActivationSource, directory: Path, cache_id: dict[str, Any]) -> dict[str, Any] | None:
    """Return the progress of an interrupted command with the same `cache_id`, and resume `source` from it.

    `cache_id` contains the settings and the models. If it or the text has changed, or there is no saved progress,
    delete the files in `directory` and return None.
    """
    with suppress(UserError, FileNotFoundError):
        progress = read_json(directory / PROGRESS_NAME, FORMAT_VERSION)
        if progress["identity"] == cache_id:
            source.load_state_dict(progress["history"], finished=False)
            logger.warning("Continuing the cache after %s tokens.", f"{sum(progress['tokens']):,}")
            return progress
    for path in directory.iterdir():
        path.unlink()
    return None


def write_cache(source: ActivationSource, config: Config, directory: Path, position: Sequence[Any]) -> None:
    """Write one file for each training chunk from `position` on, one for each held-out chunk, and the manifest."""
    layout, token_count = source.layout, config.source_batch_count * config.batch_size
    cache_id = {key: value for key, value in flatten_settings(config).items() if key not in OPERATIONAL_SETTINGS}
    cache_id["models"] = [model._asdict() for model in layout.models]
    progress = _restore_progress(source, directory, cache_id) or {"tokens": [], "checksums": [], "position": position}
    counts, checksums, position = progress["tokens"], progress["checksums"], progress["position"]
    with ProgressBar("Caching", total=token_count, initial=sum(counts), unit="tok", unit_scale=True) as progress_bar:
        while (remaining_count := token_count - sum(counts)) > 0:
            chunk = source.read_chunk(position, is_last=remaining_count <= config.refill_tokens)
            checksums.append(_write_chunk(path := directory / f"{len(counts):06d}.safetensors", chunk, layout))
            counts.append(chunk.token_count)
            position = chunk.next_position
            del chunk
            sync_path(path)
            progress |= {"identity": cache_id, "position": position, "history": source.state_dict()}
            write_json(directory / PROGRESS_NAME, {"format_version": FORMAT_VERSION, **progress})
            progress_bar.update(counts[-1])
        held_out_counts: list[int] = []
        for chunk in source.read_validation_chunks(config.train.eval_tokens):
            path = directory / f"{_get_held_out_name(len(held_out_counts))}.safetensors"
            checksums.append(_write_chunk(path, chunk, layout))
            held_out_counts.append(chunk.token_count)
            del chunk
        widths = {site: width for sites, width in layout.stacks for site in sites}
        manifest = {
            "format_version": FORMAT_VERSION,
            "models": [model._asdict() for model in layout.models],
            "context": layout.context,
            "corpora": [corpus.with_position(source.position_key, position)._asdict() for corpus in layout.corpora],
            "sites": [[*site, width] for site, width in widths.items()],
            "tokens": counts,
            "held_out_tokens": held_out_counts,
            "checksum": sum(checksums) % 2**53,
        }
        write_json(directory / CACHE_MANIFEST, manifest)
        write_text(directory / "config.yaml", to_yaml(config))
    (directory / PROGRESS_NAME).unlink()


class CacheSource:
    """Activations from a cache directory. Each file is one chunk."""

    def __init__(self, directory: Path, ranks: DistributedContext) -> None:
        self.directory, self.ranks = directory, ranks
        self.manifest = read_json(directory / CACHE_MANIFEST, FORMAT_VERSION)
        self.widths = {HookPoint(*site): width for *site, width in self.manifest["sites"]}
        self.epoch_tokens: int | None = sum(self.manifest["tokens"])
        self.position_key = f"{compute_digest(str(self.manifest)):08x}"

    def state_dict(self) -> dict[str, Any]:
        return {"cache": self.position_key}

    def close(self) -> None:
        pass

    def load_state_dict(self, saved: dict[str, Any], finished: bool) -> None:
        if saved != self.state_dict():
            raise UserError(f"the activations in {self.directory} have changed since the run read them")

    def set_layout(self, reads: tuple[HookPoint, ...], writes: tuple[HookPoint, ...], dtype: torch.dtype) -> None:
        """Set `layout`. Raise UserError if a site of `reads` or `writes` is not in the cache."""
        if missing := [site for site in reads + writes if site not in self.widths]:
            raise UserError(f"the cache {self.directory} lacks {missing[0]}; it has {', '.join(map(str, self.widths))}")
        models = tuple(ModelFingerprint(**model) for model in self.manifest["models"])
        corpora = tuple(TrainingCorpusInfo(**corpus) for corpus in self.manifest.get("corpora", ()))  # Not in format 1.
        widths = self.widths[reads[0]], self.widths[writes[0]]
        self.layout = Layout(reads, writes, *widths, models, self.manifest["context"], corpora, dtype)

    def _read_rows(self, name: str, rows: range) -> ActivationChunk:
        """Read this rank's shard of `rows` from the file `name`, in the layout's dtype."""
        shard, device = self.ranks.get_shard_range(len(rows)), self.ranks.device
        local_rows = slice(rows.start + shard.start, rows.start + shard.stop)
        with self.ranks.synchronize_errors(), open_tensors(self.directory / f"{name}.safetensors") as file:
            batch, centres, names = self.layout.empty(len(shard), device), [], set(file.keys())
            for stack, (sites, width) in zip(batch.tensors, self.layout.stacks):
                centres.append(torch.empty(len(sites), 1, width, device=device))
                for slot, site in enumerate(sites):
                    is_verifier = not rows.start and slot in self.ranks.get_shard_range(len(sites))  # One rank a site.
                    stored = read_verified_tensor(file, str(site)) if is_verifier else file.get_tensor(str(site))
                    local = stored[local_rows].to(device)
                    if f"centre:{site}" in names:
                        centres[-1][slot] = read_verified_tensor(file, f"centre:{site}")
                        stack[slot] = local if self.layout.is_centred else local + centres[-1][slot]
                    elif self.layout.is_centred:
                        centres[-1][slot] = compute_centre(stored)
                        torch.sub(local, centres[-1][slot], out=stack[slot])
                    else:
                        stack[slot] = local
        return ActivationChunk(batch, centre=Batch.from_tensors(centres) if self.layout.is_centred else None)

    def read_chunk(self, position: Sequence[int], is_last: bool = False) -> ActivationChunk:
        (chunk_count,) = position or (0,)
        index = chunk_count % len(self.manifest["tokens"])
        chunk = self._read_rows(f"{index:06d}", range(self.manifest["tokens"][index]))
        return chunk._replace(next_position=(chunk_count + 1,))

    def _get_held_out_counts(self) -> list[int]:
        if "held_out_tokens" in self.manifest:
            return self.manifest["held_out_tokens"]
        with self.ranks.synchronize_errors(), open_tensors(self.directory / "held-out.safetensors") as file:
            return file.get_slice(str(self.layout.reads[0])).get_shape()[:1]

    def read_validation_chunks(self, token_count: int) -> Iterator[ActivationChunk]:
        chunk_tokens = max(self.manifest["tokens"])
        for index, stored_count in enumerate(self._get_held_out_counts()):
            count = min(stored_count, token_count)
            for start in range(0, count, chunk_tokens):
                yield self._read_rows(_get_held_out_name(index), range(start, min(count, start + chunk_tokens)))
            token_count -= count
