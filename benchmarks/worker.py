"""Time one contender. Run as a program, it prints JSON, and its peak memory excludes the other contenders."""

import gc
import json
import re
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from itertools import count, cycle
from pathlib import Path
from typing import Any

import torch

from dictlearn.allocator import keep_freed_memory
from dictlearn.training.momentum import SLOTS_KEY
from dictlearn_kernels import linear

from .contenders import CONTENDERS, create_trainer
from .onednn import use_onednn
from .workload import Shape, Workload


def read_clock() -> float:
    """Synchronize the GPU, if there is one, and return the performance counter in seconds."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def measure_median_ms(call: Callable[[], object], seconds: float) -> float:
    """Return the median duration of `call` in milliseconds.

    After three warm-up calls, it is timed at least three times and for at least `seconds` in total.
    """
    call(), call(), call()
    times: list[float] = []
    while len(times) < 3 or sum(times) < seconds:
        start_time = read_clock()
        call()
        times.append(read_clock() - start_time)
    return 1000 * statistics.median(times)


def read_memory_bytes(field: str) -> int:
    """Return `field` of /proc/self/status, such as VmRSS, in bytes."""
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def measure_stages(work: Workload, seconds: float) -> list[dict[str, Any]]:
    """Return a table row for each stage of dictlearn's step, with its time and a lower bound in milliseconds.

    The bound is the time of the matmul alone, or of the required memory traffic at this machine's measured bandwidth.
    """
    trainer, batches, steps = create_trainer(work), cycle(work.create_batches()), count(1)
    module, durations, names = (
        trainer.dictionary,
        defaultdict[str, list[float]](list),
        cycle(["decoder backward + Adam", "encoder backward + Adam"]),
    )

    def wrap_method(method: str) -> Callable[..., Any]:
        original = getattr(module.kernels, method)

        def call_timed(*arguments: Any, **options: Any) -> Any:
            start_time, result = read_clock(), original(*arguments, **options)
            durations[next(names) if method == "backward" else method].append(read_clock() - start_time)
            return result

        return call_timed

    for method in "find_candidates", "decode", "backward":
        setattr(module.kernels, method, wrap_method(method))
    total_ms = measure_median_ms(lambda: trainer.step(next(batches), next(steps)), seconds)
    times = {name: 1000 * statistics.median(samples) for name, samples in durations.items()}
    times["gates, biases and residual"] = total_ms - sum(times.values())
    uses_int8 = getattr(module.kernels.sparse, "screen", False)
    dtype = torch.int8 if uses_int8 else torch.bfloat16 if work.device == "cuda" else torch.float32
    matmul = (lambda x, w: torch._int_mm(x, w.T)) if uses_int8 else linear
    batch, stream = next(batches), torch.zeros(1 << 27, device=work.device)
    x, weight = module.group_inputs(batch.inputs).to(dtype), module.w_enc.to(dtype)
    ms_per_byte = measure_median_ms(lambda: stream.add_(1), 0.3) / (2 * stream.nbytes)
    bounds = [measure_median_ms(lambda: [matmul(*pair).shape for pair in zip(x, weight)], 0.3)]
    # The features with a gradient or momentum: their rows are read and written once, and so are the first moments.
    is_touched = (trainer.step(batch, next(steps)).activation_counts > 0) | (trainer.state[SLOTS_KEY] >= 0)
    touched_fraction = float(is_touched.float().mean())
    decoder_bytes, encoder_bytes = (touched_fraction * matrix.nbytes for matrix in (module.w_dec, module.w_enc))
    moments = trainer.pooled_state
    sizes = (
        decoder_bytes,
        2 * (decoder_bytes + moments["w_dec.mean"].nbytes),
        2 * (encoder_bytes + moments["w_enc.mean"].nbytes),
        3 * batch.targets.nbytes,
    )
    bounds += [ms_per_byte * size for size in sizes]
    return [{"stage": name, "ms": ms, "floor, ms": bound} for (name, ms), bound in zip(times.items(), bounds)]


def measure_contender(name: str, work: Workload, seconds: float) -> dict[str, Any]:
    """Return the median step time and the peak memory of contender `name`.

    The memory is what the weights, optimizer and step add to a process that has loaded its libraries and batches.
    """
    tiny = work._replace(shape=Shape(work.shape.layers, 16, 64, 64, 4))
    if name != "compiled" and work.device == "cpu":
        CONTENDERS[name](tiny)(tiny.create_batches()[0])
    batches, gpu = cycle(work.create_batches()), work.device == "cuda"
    if gpu:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    base = torch.cuda.memory_allocated() if gpu else read_memory_bytes("VmRSS")
    step = CONTENDERS[name](work)
    ms = measure_median_ms(lambda: step(next(batches)), seconds)
    result = {
        "ms": ms,
        "peak MB": round(((torch.cuda.max_memory_allocated() if gpu else read_memory_bytes("VmHWM")) - base) / 1e6),
    }
    if output := step(next(batches)):
        result |= {"L0": float(output.l0), "candidates": output.candidate_count / work.shape.tokens}
    return result


def run_measurement(name: str, work: Workload, seconds: float) -> Any:
    """Measure contender `name`, or the stages of dictlearn's step if `name` is "stages"."""
    return measure_stages(work, seconds) if name == "stages" else measure_contender(name, work, seconds)


if __name__ == "__main__":
    keep_freed_memory()  # applies to every contender
    name, (shape, *rest), seconds = json.loads(sys.argv[1])
    work = Workload(Shape(*shape), *rest)
    if work.device == "cpu" and not name.startswith(("dictlearn", "stages")):
        use_onednn()
    print(json.dumps(run_measurement(name, work, seconds)))
