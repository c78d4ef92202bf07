"""Shared test helpers: tiny models, random dictionaries, text and subprocesses."""

import json
import os
import runpy
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from dictlearn.config.schema import ModelConfig
from dictlearn.dictionary.module import Dictionary
from dictlearn.dictionary.spec import DictionarySpec, resolve_hook_points
from dictlearn.model.fingerprint import ModelFingerprint
from dictlearn.text.corpus import open_corpus

ROOT = Path(__file__).parents[1]
PYTHIA = "EleutherAI/pythia-70m"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@cache
def read_prose():
    """Return up to 300 paragraphs of the `builtin:pydoc` corpus, which needs no download."""
    return [paragraph for document in open_corpus("builtin:pydoc") for paragraph in document.split("\n\n")][:300]


def make_passages():
    """Return the paragraphs of `read_prose` as `Passage` objects, assigned to 20 source documents."""
    from analysis.data.splits import Passage

    return [Passage(text, index % 20) for index, text in enumerate(read_prose())]


def generate_control_texts(text_count, word_count, predictable_fraction=0.85, seed=7):
    """Generate texts in the control model's language. With `predictable_fraction` 0, use its twin's language."""
    language = runpy.run_path(str(ROOT / "recipes/control_model.py"))["Language"](predictable_fraction)
    rng = np.random.default_rng(seed)
    return [language.text(word_count, rng) for _ in range(text_count)]


def write_rows(path, rows, column="text"):
    path.write_text("".join(json.dumps({column: row}) + "\n" for row in rows))
    return path


def open_mock_hub_corpus(directory, texts, shard_count, revision="a" * 40):
    """Open a streamed corpus with the real `datasets` loader, redirected from the Hub to local Parquet files."""
    import datasets
    import pyarrow.parquet

    directory.mkdir(exist_ok=True)
    for index, shard in enumerate(np.array_split(texts, shard_count)):
        pyarrow.parquet.write_table(pyarrow.table({"text": shard}), directory / f"train-{index:03d}.parquet")
    load = datasets.load_dataset
    with patch("datasets.load_dataset", lambda _, *arguments, **options: load(str(directory), *arguments, **options)):
        return open_corpus("some/corpus", revision=revision)


def tiny_tokenizer(bos=True, size=600):
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(read_prose(), vocab_size=size, special_tokens=["<s>", "</s>"], show_progress=False)
    special_tokens = {"bos_token": "<s>"} if bos else {}
    return PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, eos_token="</s>", **special_tokens)


def train_sentencepiece_tokenizer():
    """Train a tokenizer that handles spaces and unknown characters as Llama 2 and Mistral do."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE(byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.train_from_iterator(
        read_prose(), trainers.BpeTrainer(vocab_size=340, special_tokens=["<s>", "</s>"], show_progress=False)
    )
    state = json.loads(backend.to_str())
    state["model"]["vocab"] |= {f"<0x{byte:02X}>": 340 + byte for byte in range(256)}
    backend = Tokenizer.from_str(json.dumps(state))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    backend.decoder = decoders.Sequence(list(steps))
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


GQA = {"num_key_value_heads": 2, "head_dim": 8}  # grouped-query attention
# Layout name -> (transformers model type, overrides of the default config in `tiny_model`).
LAYOUTS = {
    **{name: (name, {}) for name in ("gpt2", "gpt_neox", "bloom", "phi")},
    **{name: (name, GQA) for name in ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text")},
    **{name: (name, GQA) for name in ("glm4", "olmo", "olmo2", "exaone4", "cohere", "phi3")},
    "sequential_neox": ("gpt_neox", {"use_parallel_residual": False}),
    "gptj": ("gptj", {"rotary_dim": 4}),
    "granite": ("granite", GQA | {"residual_multiplier": 0.3, "logits_scaling": 4.0, "embedding_multiplier": 3.0}),
    "mixtral": ("mixtral", GQA | {"num_local_experts": 2}),
    "falcon": ("falcon", {}),
    "falcon_40b": ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "falcon_rw": ("falcon", {"parallel_attn": False, "multi_query": False, "alibi": True}),
    "opt": ("opt", {"ffn_dim": 64, "word_embed_proj_dim": 32, "init_std": 0.2}),
    "gemma3": ("gemma3", {}),
}


def perturb_vectors(model):
    """Add noise to the gains and biases in place, so that omitting one changes the output. Return `model`."""
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
    return model


def tiny_model(layout="gpt_neox", seed=0, **options):
    from transformers import AutoConfig, AutoModelForCausalLM

    model_type, overrides = LAYOUTS[layout]
    config = {"vocab_size": 600, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
    config |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None, "initializer_range": 0.2}
    if model_type != "gpt2":
        config |= {"intermediate_size": 64, "max_position_embeddings": 512}
    config |= overrides | options
    if model_type == "gemma3":  # with a vision tower that is larger than its language model
        vision = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4}
        vision |= {"image_size": 28, "patch_size": 14}
        config = {"text_config": config | GQA, "vision_config": vision, "mm_tokens_per_image": 4}
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **config)).eval()


def create_random_dictionary(kind="wcc", layers=(0, 1, 2), features=24, width=16, seed=0, model=None, **options):
    """Create a dictionary with nonzero biases, unequal scales and one dead feature."""
    reads, writes = resolve_hook_points(kind, ModelConfig(), list(layers))
    models = (model.fingerprint if model else ModelFingerprint("some/model"),)
    options.setdefault("activation", "topk" if options.get("top_k") else "jumprelu")
    dictionary = Dictionary(DictionarySpec(kind, reads, writes, features, width, width, models=models, **options))
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, tensor in dictionary.state_dict().items():
            if name.endswith(("scale", "threshold")):
                tensor.uniform_(0.5, 2.0, generator=generator)
            else:
                tensor.normal_(0, 0.3, generator=generator)
        dictionary.w_enc[0, 0], dictionary.w_dec[0, 0] = 0, 0
        if reads == writes:
            dictionary.output_mean.copy_(dictionary.input_mean), dictionary.output_scale.copy_(dictionary.input_scale)
    return dictionary


def compute_replacement_kl(model, dictionary, ids):
    """Return the differentiable KL divergence at each unmasked token of `ids`, with every MLP's output replaced."""
    spec, acts = dictionary.spec, []
    mask = model.run_with_cache([ids], spec.sites).token_mask

    def replace_output(slot, module, inputs, output):
        source = inputs[0] if spec.reads[slot].hook == "mlp_in" else output
        x = (source[mask] - dictionary.input_mean[slot]) / dictionary.input_scale[slot]
        pre = x @ dictionary.w_enc[slot].T + dictionary.b_enc[slot]
        acts.append(pre * (pre > dictionary.threshold[slot]))
        total = dictionary.b_dec[slot] + (x @ dictionary.w_skip[slot].T if spec.skip else 0)
        for index, (group, written_slot) in enumerate(spec.decoder.connections):
            if written_slot == slot:
                total = total + acts[group] @ dictionary.w_dec[index]
        return output.index_put((mask,), total * dictionary.output_scale[slot] + dictionary.output_mean[slot])

    clean = model.module(torch.tensor([ids])).logits[mask].log_softmax(1).detach()
    with ExitStack() as hooks:
        for slot, site in enumerate(spec.writes):
            hooks.enter_context(model.blocks[site.layer].mlp.register_forward_hook(partial(replace_output, slot)))
        spliced = model.module(torch.tensor([ids])).logits[mask].log_softmax(1)
    return (clean.exp() * (clean - spliced)).sum(1)


def make_activations(token_count=8192, layers=2, width=16, atom_count=24, mean_l0=3, seed=0):
    """Generate activations that are sparse sums of random unit-norm atoms.

    Returns:
        The activations, [tokens, layers, d_model], and the atoms, [atoms, layers, d_model].
    """
    generator = torch.Generator().manual_seed(seed)
    directions = torch.nn.functional.normalize(torch.randn(atom_count, layers, width, generator=generator), dim=-1)
    is_active = torch.rand(token_count, atom_count, generator=generator) < mean_l0 / atom_count
    codes = is_active * (1 + torch.rand(token_count, atom_count, generator=generator))
    return torch.einsum("ta,ald->tld", codes, directions), directions


def load_run_weights(run):
    """Load the tensors of all dictionaries of a finished run, keyed by `DICTIONARY.TENSOR`."""
    import dictlearn

    paths = sorted((run / "dictionaries").iterdir())
    return {f"{path.name}.{key}": value for path in paths for key, value in dictlearn.load(path).state_dict().items()}


def read_metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def format_flags(settings):
    return [argument for key, value in settings.items() for argument in (f"--{key}", *str(value).split("|"))]


def start_python(*arguments, **options):
    """Start a single-threaded Python process in the repository root. The `before` option is a command prefix."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'kernels'}"}
    environment |= options.pop("env", {})
    command = [*options.pop("before", ()), sys.executable, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True, **pipes | options)


def wait_for_exit(process, status=0):
    """Wait for `process`, assert that it exits with `status` (any nonzero status if None), and return its output."""
    try:
        output, _ = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode != 0 if status is None else process.returncode == status, output[-3000:]
    return output


EXPORT_CASES = [
    ("saelens", "sae", {"layers": [1]}),
    ("saelens", "sae", {"layers": [1], "top_k": 3}),
    ("saelens", "transcoder", {"layers": [2], "skip": True}),
    ("saelens", "transcoder", {"layers": [0]}),
    ("saelens", "transcoder", {"layers": [0], "top_k": 3, "skip": True}),
    ("saelens", "sae", {}),
    ("circuit-tracer", "clt", {}),
    ("circuit-tracer", "transcoder", {"skip": True}),
]


def load_external(source, format, model="some/model", *arguments, **options):
    """Convert another library's files and load the result, which is written next to `source` if that is local."""
    import dictlearn
    from dictlearn.interop.conversion import import_dictionary

    directory = tempfile.mkdtemp(dir=Path(source).parent if Path(source).exists() else None, prefix=".imported")
    import_dictionary(source, format, str(model), directory, *arguments, **options)
    return dictlearn.load(directory)


def find_peers_python():
    """Return the interpreter of the peer libraries' environment, which `make peers` builds."""
    import pytest

    python = Path(os.environ.get("PEERS_PYTHON", ROOT / ".peers/bin/python"))
    if not python.exists() and not os.environ.get("CI"):
        pytest.skip("needs the peers' environment: make peers")
    return python


def run_peer_script(script, *arguments):
    """Run `script` in the peer libraries' environment."""
    result = subprocess.run([find_peers_python(), script, *map(str, arguments)], capture_output=True, text=True)
    assert not result.returncode, result.stderr[-3000:]


def wait_for_plot(page, caption):
    """Scroll to the first plot whose caption contains `caption`, wait until it is rendered, and return its locator."""
    plot = page.locator("figure", has=page.locator("figcaption", has_text=caption)).first.locator(".plot")
    plot.scroll_into_view_if_needed()
    plot.locator(".main-svg").first.wait_for()
    return plot


def make_effects(newline_logit, length_logit):
    return {"newline_logit": newline_logit, "length_logit": length_logit}


def get_scope(name):
    """Return the scope of the built-in family `name`, as families.json has it."""
    from analysis.line_breaking.families import FAMILIES

    return next(family.scope._asdict() for family in FAMILIES if family.name == name)
