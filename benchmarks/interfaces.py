"""Time the interfaces other than training: encode, decode, load and --help. Run with -m benchmarks.interfaces."""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from tempfile import TemporaryDirectory

import torch

import dictlearn
from dictlearn.allocator import keep_freed_memory
from dictlearn.tables import format_table

from .worker import measure_median_ms
from .workload import Shape, Workload

# Each case is (features per layer, tokens).
CASES = [(1024, 1), (1024, 100), (1024, 20_000), (16_384, 1), (16_384, 100), (16_384, 4000)]


@torch.no_grad()
def encode_dense(dictionary: dictlearn.Dictionary, x: torch.Tensor) -> torch.Tensor:
    """Encode `x`, [tokens, layers, d_model], with one batched matmul. Return [layers, tokens, features]."""
    pre = torch.baddbmm(dictionary.b_enc[:, None], x.transpose(0, 1), dictionary.w_enc.mT)
    return pre.mul_(pre > dictionary.threshold[:, None])


def main() -> None:
    keep_freed_memory()
    rows = []
    for feature_count, token_count in CASES:
        dictionary, x = (
            Workload(Shape(6, 512, feature_count, token_count, 80), "wcc", "jumprelu", "cpu").create_dictionary(),
            torch.randn(token_count, 6, 512),
        )
        with TemporaryDirectory() as directory:
            dictionary.save(directory)
            calls: dict[str, Callable[[], object]] = {
                "encode": partial(dictionary.encode, x),
                "dense encode": partial(encode_dense, dictionary, x),
                "decode": partial(dictionary.decode, dictionary.encode(x)),
                "load": partial(dictlearn.load, directory),
            }
            times = {f"{name}, ms": measure_median_ms(call, 0.3) for name, call in calls.items()}
        rows.append({"features a layer": feature_count, "tokens": token_count, **times})
    run_help = partial(subprocess.check_output, [sys.executable, "-m", "dictlearn", "train", "--help"])
    print(f"{format_table(rows)}\ndictlearn train --help: {measure_median_ms(run_help, 0.3):.0f} ms")


if __name__ == "__main__":
    main()
