"""Check every use of a model against plain hooks on the model itself, for every causal architecture.

`python tests/conformance/sweep.py` writes docs/models.md. With model types as arguments, it only prints their rows.
"""

import sys
import tempfile
import traceback
from collections import Counter, defaultdict
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path
from threading import Event

import torch
import transformers
from torch.testing import assert_close

sys.path.insert(0, str(Path(__file__).parents[1]))

from conformance.miniatures import MODEL_TYPES, create_miniature

import dictlearn
from dictlearn.distributed import DistributedContext
from dictlearn.model.sites import HookPoint
from dictlearn.training.inputs import resolve_inputs
from support import ROOT, create_random_dictionary, tiny_tokenizer, write_rows

# Longer than the miniatures' sliding windows and chunks.
IDS = [0, *torch.randint(2, 600, (23,), generator=torch.Generator().manual_seed(0)).tolist()]
LAYER, FEATURE, TARGET = 1, 3, 7
TOLERANCE = 2e-3  # of the largest expected value
get_tokenizer = cache(tiny_tokenizer)


class Unsupported(Exception):
    """The miniature itself fails at this without dictlearn, so there is no reference."""


def assert_near(actual, expected):
    actual, expected = torch.as_tensor(actual).float(), torch.as_tensor(expected).float()
    assert_close(actual, expected, rtol=0, atol=TOLERANCE * float(expected.abs().max()))


@contextmanager
def hook_block(features, layer, edit):
    """Pass a block's output, [sequences, tokens, d_model], through `edit`, with torch's own hooks."""

    def edit_output(_, inputs, output):
        stream = output[0] if isinstance(output, tuple | list) else output
        stream = edit(stream) if stream.ndim == 3 else torch.cat([edit(stream[0])[None], stream[1:]])
        return (stream, *output[1:]) if isinstance(output, tuple | list) else stream

    with features.model.blocks[layer].register_forward_hook(edit_output):
        yield


def run_reference(features, ids, edit=lambda stream: stream):
    """Return the logits and the output of block LAYER, from an unpadded pass without a cache."""
    streams = []
    with hook_block(features, LAYER, lambda stream: streams.append(edit(stream)) or streams[-1].clone()):
        return features.model.module(input_ids=torch.tensor([ids]), use_cache=False).logits[0], streams[0]


def check_train(features, directory):
    """The buffer holds the model's activations, after loading from disk, truncating and padding."""
    rows = [IDS, IDS[:9]]
    settings = {"model.name": str(directory), "model.layers": LAYER, "dictionary.kind": "sae", "data.context": 32}
    settings |= {"data.source": str(write_rows(directory / "rows.jsonl", rows, "input_ids")), "train.device": "cpu"}
    config = dictlearn.load_config(settings | {"train.tokens": 64, "train.batch_size": 64, "model.products": "exact"})
    with closing(resolve_inputs(config, DistributedContext()).open_source(config, Event(), directory)) as source:
        actual = source.read_chunk((), is_last=True).batch.inputs[0]
    expected = run_reference(features, IDS)[1][0].detach()
    assert_near(actual, expected[torch.cdist(actual, expected).argmin(1)])


def check_read(features, directory):
    read = features.read([IDS[:9], IDS])
    streams = torch.cat([run_reference(features, ids)[1][0].detach() for ids in (IDS[:9], IDS)])
    expected = features.dictionary.encode(streams[:, None].expand(-1, 2, -1)).to_dense()[:, 0]
    assert not read.masked.all()
    assert_near(read.matrix.toarray()[~read.masked, : expected.shape[1]], expected[~read.masked])


@torch.no_grad()
def check_intervene(features, directory):
    """Steering during cached generation is the same as adding the vector at each call; by 0, it changes nothing."""
    ids, module = torch.tensor([IDS[:12]]), features.model.module
    options = {"max_new_tokens": 4, "do_sample": False, "eos_token_id": None, "suppress_tokens": [0, 1]}
    options |= {"attention_mask": torch.ones_like(ids), "output_logits": True, "return_dict_in_generate": True}
    for amount in 0.0, 0.3 * float(run_reference(features, IDS)[1].norm(dim=-1).median()) / 32**0.5:
        vector = amount * features.dictionary.directions(0, [FEATURE])[0, 0]

        def add_vector(stream, vector=vector):
            is_prompt = stream.shape[1] >= ids.shape[1]
            return stream + vector * (torch.arange(stream.shape[1]) >= is_prompt)[:, None]

        try:
            with hook_block(features, LAYER, add_vector):
                expected = module.generate(ids, **options)
        except Exception as error:
            raise Unsupported from error
        with features.steer({(LAYER, FEATURE): amount}):
            actual = module.generate(ids, **options)
        is_unmasked = ~torch.from_numpy(features.read([expected.sequences[0, :-1].tolist()]).masked)
        if amount == 0 or is_unmasked[1:].all():
            assert_near(torch.cat(actual.logits), torch.cat(expected.logits))


def check_gradients(features, directory):
    delta = torch.zeros(1, len(IDS), features.spec.d_out, requires_grad=True)
    try:
        (gradient,) = torch.autograd.grad(run_reference(features, IDS, delta.add)[0][-1, TARGET], delta)
    except Exception as error:
        raise Unsupported from error
    result = features.gradients(IDS, TARGET)
    is_unmasked = ~result.activations.masked
    assert_near(result.values[is_unmasked, 0], gradient[0, is_unmasked] @ features.dictionary.directions(0)[:, 0].T)


def check_graph(features, directory):
    """The edges into a logit add up to the model's logit; and those into a feature, to its pre-activation."""
    graph = features.attribute(IDS, 20, TARGET)
    totals = graph.edges.sum(1) + graph.biases + graph.unexpanded
    logits = run_reference(features, IDS)[0][-1].detach().double()
    if cap := getattr(features.model.module.config.get_text_config(), "final_logit_softcapping", None):
        logits = cap * (logits / cap).atanh()
    assert abs(totals[0] - (logits[TARGET] - logits.mean())) < TOLERANCE * logits.abs().max()
    assert_near(totals, graph.values)


def check_qk(features, directory):
    """In every block, the difference of two decomposed scores is the log ratio of the model's attention weights."""
    graph, module = features.attribute(IDS, 5, TARGET), features.model.module
    module.set_attn_implementation("eager")
    with torch.no_grad():
        patterns = module(input_ids=torch.tensor([IDS]), use_cache=False, output_attentions=True).attentions
    cap = getattr(module.config.get_text_config(), "attn_logit_softcapping", None)
    for layer, pattern in enumerate(patterns):
        keys = pattern[0, 1, -1].topk(2).indices.tolist()
        scores = [graph.qk((layer, 1), -1, key) for key in keys]
        sums = torch.tensor(
            [(score.queries.vectors @ score.keys.vectors.T).sum() + score.position_bias for score in scores]
        )
        sums = cap * (sums / cap).tanh() if cap else sums
        expected = pattern[0, 1, -1, keys].double().log()
        assert abs((sums[0] - sums[1]) - (expected[0] - expected[1])) < 0.01 * (1 + sums.abs().max())
    assert patterns


CHECKS = {
    "train": check_train,
    "read": check_read,
    "intervene": check_intervene,
    "gradients": check_gradients,
    "graph": check_graph,
    "QK": check_qk,
}


def check_architecture(module, directory):
    """Return for each use "yes", "refused" or "no reference". Anything else is raised."""
    module.save_pretrained(directory)
    tokenizer = get_tokenizer()
    tokenizer.save_pretrained(directory)
    try:
        model = dictlearn.LanguageModel(module, tokenizer)
        width = model.run_with_cache([IDS], [HookPoint(LAYER)]).acts[HookPoint(LAYER)].shape[-1]
        layers = [LAYER, len(model.blocks) - 1]
        features = dictlearn.Features(create_random_dictionary("sae", layers, width=width, model=model), model)
    except dictlearn.UserError:
        return dict.fromkeys(CHECKS, "refused")
    outcomes = {}
    for use, check in CHECKS.items():
        try:
            check(features, directory)
            outcomes[use] = "yes"
        except dictlearn.UserError:
            outcomes[use] = "refused"
        except Unsupported:
            outcomes[use] = "no reference"
    return outcomes


def format_page(rows, unbuilt):
    groups = defaultdict(list)
    for model_type, outcomes in rows.items():
        groups[*outcomes.values()].append(model_type)
    counts = Counter(use for outcomes in rows.values() for use, outcome in outcomes.items() if outcome == "yes")
    lines = [
        f"| {', '.join(names)} | {' | '.join(outcomes)} |"
        for outcomes, names in sorted(groups.items(), key=lambda item: (-item[0].count("yes"), item[0]))
    ]
    return f"""# Supported models

Generated by `python tests/conformance/sweep.py`, with transformers {transformers.__version__}.
Each architecture is a tiny random model with its default config's options, and each use is compared with plain hooks on
that model. *Refused* is an error that gives the reason; *no reference* means that the tiny model fails at this by
itself. Your own model is [checked again](inputs.md#models) when it is used.

| Model types | {" | ".join(CHECKS)} |
|---|{"---|" * len(CHECKS)}
{chr(10).join(lines)}
| **Of {len(rows)}** | {" | ".join(str(counts[use]) for use in CHECKS)} |

Interventions are checked during generation with a cache. Encoder models such as BERT are refused unless their config
sets `is_decoder`.

## Limitations

These could not be built at a tiny size, and are untested: {", ".join(unbuilt)}.
"""


def main():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    rows, unbuilt, failures = {}, [], []
    for model_type in sys.argv[1:] or MODEL_TYPES:
        try:
            module = create_miniature(model_type)
        except Exception:
            unbuilt.append(model_type)
            continue
        try:
            with tempfile.TemporaryDirectory() as directory:
                rows[model_type] = check_architecture(module, Path(directory))
            print(model_type, *rows[model_type].values(), flush=True)
        except Exception:
            failures.append(model_type)
            print(model_type, "FAILED", traceback.format_exc(), flush=True)
    if failures:
        sys.exit(f"wrong results or raw errors: {' '.join(failures)}")
    if not sys.argv[1:]:
        (ROOT / "docs/models.md").write_text(format_page(rows, unbuilt))


if __name__ == "__main__":
    main()
