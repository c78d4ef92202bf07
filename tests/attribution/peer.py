"""Compute circuit-tracer's graph of an exported dictionary, and validate graph.json against its data model.

Run with the peer environment's Python: peer.py DIRECTORY
"""

import json
import sys
from pathlib import Path

import torch
from circuit_tracer import ReplacementModel, attribute
from circuit_tracer.frontend.graph_models import Model
from circuit_tracer.graph import compute_graph_scores
from circuit_tracer.transcoder.cross_layer_transcoder import load_clt
from safetensors.torch import save_file

directory, options = Path(sys.argv[1]), {"device": torch.device("cpu"), "dtype": torch.float32}
Model.model_validate_json((directory / "graph.json").read_text())
clt = load_clt(str(directory / "export"), "mlp.hook_in", "hook_mlp_out", **options)
model = ReplacementModel.from_pretrained_and_transcoders("distilgpt2", clt, **options)
graph = attribute(torch.tensor(json.loads((directory / "ids.json").read_text())), model, batch_size=64)
results = {
    "features": graph.active_features[graph.selected_features],
    "adjacency": graph.adjacency_matrix,
    "scores": torch.tensor(compute_graph_scores(graph)),
}
save_file({name: tensor.detach().contiguous() for name, tensor in results.items()}, directory / "reference.safetensors")
