"""Time one contender of `benchmarks.graphs` and print one JSON line. Usage: graph_worker.py SETTINGS_AS_JSON."""

import json
import resource
import sys
import time
from collections.abc import Callable
from typing import Any


def prepare_dictlearn(settings: dict[str, Any]) -> Callable[[], object]:
    import dictlearn

    features = dictlearn.Features(settings["dictionary"])
    return lambda: features.attribute(settings["ids"], settings["nodes"])


def prepare_circuit_tracer(settings: dict[str, Any]) -> Callable[[], object]:
    import torch
    from circuit_tracer import ReplacementModel, attribute
    from circuit_tracer.transcoder.cross_layer_transcoder import load_clt

    options = {"device": torch.device("cpu"), "dtype": torch.float32}
    clt = load_clt(settings["dictionary"], "mlp.hook_in", "hook_mlp_out", lazy_decoder=False, **options)
    model = ReplacementModel.from_pretrained_and_transcoders(settings["model"], clt, **options)
    return lambda: attribute(
        torch.tensor(settings["ids"]), model, max_feature_nodes=settings["nodes"], batch_size=settings["batch"]
    )


def main() -> None:
    settings = json.loads(sys.argv[1])
    build_graph = (prepare_circuit_tracer if "batch" in settings else prepare_dictlearn)(settings)
    seconds: list[float] = []
    while len(seconds) < 3 and sum(seconds) < settings["seconds"]:
        start_time = time.perf_counter()
        build_graph()
        seconds.append(time.perf_counter() - start_time)
    print(json.dumps({"seconds": min(seconds), "peak GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6}))


if __name__ == "__main__":
    main()
