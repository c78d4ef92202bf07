"""Compile every Triton kernel configuration for NVIDIA and AMD targets, with no GPU, and check its resources.

python -m benchmarks.compile_kernels
"""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import chain, product
from tempfile import NamedTemporaryFile
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from dictlearn.tables import format_table
from dictlearn_kernels import GpuTarget
from dictlearn_kernels.gpu import backward, decode, encode, rounding, segments
from dictlearn_kernels.gpu.launch import get_compiler_options

# Per program, on a T4, an A100, an RTX 3090, an H100, a B200 and an MI300.
MAX_SHARED_BYTES: dict[int | str, int] = {
    75: 64 << 10,
    80: 163 << 10,
    86: 99 << 10,
    90: 227 << 10,
    100: 227 << 10,
    "gfx942": 64 << 10,
}
FULLY_CHECKED_ARCH = 90  # The others are compiled only with the state dtype that is the default for each product dtype.
TYPE_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
INDEX_POINTER_TYPES = dict.fromkeys(
    [
        "flat_ptr",
        "counter_ptr",
        "row_starts_ptr",
        "column_ptr",
        "table_ptr",
        "matrix_table_ptr",
        "starts_ptr",
        "order_ptr",
    ],
    "i64",
)
INT32_POINTERS = (
    "listed_columns_ptr",
    "listed_starts_ptr",
    "group_starts_ptr",
    "list_index_ptr",
    "token_ptr",
    "slots_ptr",
    "matrix_ids_ptr",
)
# ADAM, PER_ELEMENT, TIED_SITES, DOTS and `is_rare`, for an encoder and a decoder: unfused, plain Adam, and row-wise.
BACKWARD_VARIANTS = [
    *((adam, adam, 0, dots, False) for adam, dots in product((False, True), repeat=2)),
    *((True, False, int(dots), dots, is_rare) for dots, is_rare in product((False, True), repeat=2)),
]
WIDTHS = (768, 100)  # The first is a multiple of the tile width, and the second is not.


class KernelConfig(NamedTuple):
    title: str
    kernel: Any
    pointer_types: dict[str, str]  # Element types that are neither fp32 nor in INDEX_POINTER_TYPES.
    constants: dict[str, Any]  # Includes the launch options.
    uses_tensor_cores: bool


def _get_target(arch: int | str) -> GpuTarget:
    return GpuTarget("cuda" if isinstance(arch, int) else "hip", arch)


def list_configs(arch: int | str) -> Iterator[KernelConfig]:
    target = _get_target(arch)
    type_names = {dtype: TYPE_NAMES[dtype] for dtype in (torch.float32, target.product_dtype)}
    yield KernelConfig("segment sum", segments.segment_sum_kernel, {}, segments.SETTINGS, False)
    for width, (dtype, name) in product(WIDTHS, type_names.items()):
        constants = {"WIDTH": width, **decode.get_launch_settings(width)}
        yield KernelConfig(f"decode {width} {name}", decode.decode_kernel, {"weight_ptr": name}, constants, False)
        constants = {"WIDTH": width, **rounding.SCALE_SETTINGS}
        pointer_types = {"weight_ptr": name, "matrix_ids_ptr": "i32"}
        yield KernelConfig(f"scale {width} {name}", rounding.scale_rows_kernel, pointer_types, constants, False)
        for counts_rows in False, True:
            constants = {"WIDTH": width, "COUNTS_ROWS": counts_rows, **encode.get_launch_settings(dtype, width, target)}
            title = f"encode {width} {name}" + " counts_rows" * counts_rows
            yield KernelConfig(
                title, encode.encode_kernel, {"x_ptr": name, "weight_ptr": name}, constants, target.has_bfloat16
            )
        state_names = ["fp32", "bf16"] if arch == FULLY_CHECKED_ARCH else ["bf16" if name == "bf16" else "fp32"]
        for state, (adam, per_element, tied, dots, is_rare) in product(state_names, BACKWARD_VARIANTS):
            pointer_types = dict.fromkeys(INT32_POINTERS, "i32") | {"upstream_ptr": name, "dots_ptr": name}
            pointer_types |= dict.fromkeys(["weight_ptr", "tied_ptr"] + ["exp_avg_ptr"] * adam, state)
            pointer_types |= {"exp_avg_sq_ptr": state} if per_element else {}
            flags = {"ADAM": adam, "PER_ELEMENT": per_element, "TIED_SITES": tied, "DOTS": dots}
            enabled = [key.lower() for key, value in (flags | {"rare": is_rare}).items() if value]
            constants = {"WIDTH": width, **flags, **backward.get_launch_settings(dtype, width, target, is_rare)}
            title = " ".join([f"backward {width} {name}, {state} state", *enabled])
            yield KernelConfig(
                title, backward.backward_kernel, pointer_types, constants, constants["BLOCK_FEATURES"] > 1
            )


def measure_resources(
    kernel: Any, pointer_types: dict[str, str], constants: dict[str, Any], arch: int | str
) -> dict[str, Any]:
    """Compile `kernel` for `arch`, and return its use of registers, spills, shared memory and tensor cores."""
    options = {key: value for key, value in constants.items() if key.startswith(("num_", "maxnreg"))}
    scalar_types = {int: "i32", float: "fp32"}
    signature = {
        name: "constexpr"
        if name in constants
        else scalar_types.get(kind) or "*" + (INDEX_POINTER_TYPES | pointer_types).get(name, "fp32")
        for name, kind in kernel.fn.__annotations__.items()
        if name != "return"
    }
    # As in a real launch, pointers are aligned, and so are the sizes if the width is a multiple of 16.
    aligned_types = ("*", "i32") if constants.get("WIDTH", 1) % 16 == 0 else "*"
    aligned = {
        (i,): [["tt.divisibility", 16]]
        for i, (name, kind) in enumerate(signature.items())
        if kind.startswith(aligned_types) and name not in kernel.do_not_specialize
    }
    source = ASTSource(
        kernel, signature, {key: value for key, value in constants.items() if key not in options}, aligned
    )
    vendor = _get_target(arch).vendor
    target = GPUTarget(vendor, arch, 32 if vendor == "cuda" else 64)
    compiled = triton.compile(source, target, get_compiler_options(vendor) | options)
    if vendor == "hip":
        counts = {
            key: int(value) for key, value in re.findall(r"; (NumVgprs|ScratchSize): (\d+)", compiled.asm["amdgcn"])
        }
        return {
            "registers": counts["NumVgprs"],
            "spilled bytes": counts["ScratchSize"],
            "shared bytes": compiled.metadata.shared,
            "tensor cores": "v_mfma" in compiled.asm["amdgcn"],
        }
    with NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    counts = {key: int(value) for key, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
    return {
        "registers": counts["REG"],
        "spilled bytes": counts["STACK"] + counts["LOCAL"],
        "shared bytes": compiled.metadata.shared,
        "tensor cores": bool(re.search(r"\b(wg)?mma\.", compiled.asm["ptx"])),
    }


def check_architecture(arch: int | str) -> tuple[list[dict[str, Any]], list[str]]:
    """Return the resources of each configuration on `arch`, and the titles of those that fail the check."""
    rows, failures = [], []
    configs = {str(config[1:]): config for config in list_configs(arch)}  # Some variants have equal settings.
    for title, kernel, pointer_types, constants, uses_tensor_cores in configs.values():
        usage = measure_resources(kernel, pointer_types, constants, arch)
        rows.append({"kernel": title, "arch": arch, **usage})
        exceeds_memory = usage["spilled bytes"] or usage["shared bytes"] > MAX_SHARED_BYTES[arch]
        if exceeds_memory or usage["tensor cores"] != uses_tensor_cores:
            failures.append(f"{title} on {arch}")
    return rows, failures


def main() -> None:
    with ProcessPoolExecutor(min(len(MAX_SHARED_BYTES), os.cpu_count() or 1)) as pool:
        rows, failures = ([*chain(*parts)] for parts in zip(*pool.map(check_architecture, MAX_SHARED_BYTES)))
    print(format_table(rows))
    if failures:
        sys.exit("spills, too much shared memory or the wrong arithmetic units: " + "; ".join(failures))


if __name__ == "__main__":
    main()
