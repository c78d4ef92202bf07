"""The schema of the training settings. A field's docstring is its `--help` text and its reference entry."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NewType

from ..errors import UserError

RegisteredName = NewType("RegisteredName", str)  # case-insensitive; training checks it against a registry

DEFAULT_WRAP_WIDTHS = tuple(range(15, 151, 5))
CPU_BATCH_SIZE, CPU_BUFFER_TOKENS = 1024, 65_536


@dataclass(frozen=True)
class ModelConfig:
    """Section `model`: the language model and its hook points."""

    name: str = ""
    """Hugging Face causal language model: a Hub id or a local directory."""
    revision: str | None = None
    """Hub branch, tag or commit of the model."""
    layers: list[int] = field(default_factory=list)
    """Zero-based transformer block indices. Default: every block."""
    reads: str | None = None
    """Input hook point: resid, resid_pre, resid_mid, mlp_in, mlp_out, or a module path such as
    'model.layers.{layer}.self_attn'. Append ':input' for the module's input. Default: determined by dictionary.kind."""
    writes: str | None = None
    """Hook point to reconstruct. Default: determined by dictionary.kind; model.reads for kinds that reconstruct their
    input."""
    compare: str | None = None
    """Second language model, for dictionary.kind diff."""
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """Data type of the language model's weights."""
    products: Literal["auto", "exact"] = "auto"
    """Matmul precision of a float32 model. auto uses the device's fastest format that is measured to leave the
    activations almost unchanged; exact uses float32."""
    batch_size: int | None = None
    """Sequences per forward pass of the language model. Default: selected from the device and its free memory."""


@dataclass(frozen=True)
class DataConfig:
    """Section `data`: the training corpus and its preprocessing."""

    source: str = "builtin:sotu"
    """Training data: a Hub dataset, file, directory, glob, activation cache, builtin:sotu, builtin:pydoc or
    builtin:stdlib."""
    subset: str | None = None
    """Configuration name of a Hub dataset."""
    revision: str | None = None
    """Branch, tag or commit of a Hub dataset. A run is pinned to the commit that it started with."""
    split: str = "train"
    """Split of a Hub dataset."""
    column: str | None = None
    """Column that contains text, token ids or chat messages. Default: text, else input_ids, messages or
    conversations."""
    chat_tokens: Literal["all", "assistant"] = "all"
    """Which tokens of a chat to train on. The language model always processes the entire chat."""
    context: int = 256
    """Sequence length in tokens."""
    wrap_share: float = 0.0
    """Fraction of passages that are rewrapped to a fixed line width."""
    wrap_widths: list[int] = field(default_factory=lambda: list(DEFAULT_WRAP_WIDTHS))
    """Line widths, in characters, to sample from when rewrapping."""


@dataclass(frozen=True)
class BufferConfig:
    """Section `buffer`: the activation shuffle buffer."""

    tokens: int | None = None
    """Shuffle buffer size in tokens, summed over ranks. Default: 65,536 on a CPU; on a GPU, up to 2²⁰ as memory
    allows."""
    reuse: int | None = None
    """Number of times that each activation is trained on. Default: 1 to 4, from the ratio of the language model's cost
    to a training step's; 1 for a cache or tensors."""


@dataclass(frozen=True)
class DictionaryConfig:
    """Section `dictionary`: the architecture and initialisation of the dictionaries."""

    kind: Literal["wcc", "sae", "transcoder", "clt", "strict", "acausal", "diff"] = "wcc"
    """Architecture, which determines the sites that features read and write: weakly causal crosscoder (wcc), sparse
    autoencoder (sae), transcoder, cross-layer transcoder (clt), strictly causal (strict) or acausal crosscoder, or
    crosscoder of two models (diff)."""
    features: list[int] = field(default_factory=lambda: [1024])
    """Feature count per layer, or in total for the kinds acausal and diff. Several values train several dictionaries on
    one activation stream."""
    nesting: list[int] = field(default_factory=list)
    """Matryoshka prefixes, in features per layer. Each is also trained to reconstruct alone; the full size is implied.
    """
    target_l0: list[float] = field(default_factory=lambda: [60.0])
    """Target count of active features per token, summed over layers. Several values define a sweep."""
    seeds: list[int] = field(default_factory=lambda: [0])
    """Initialisation seeds. One dictionary is trained per seed."""
    activation: RegisteredName = RegisteredName("jumprelu")
    """Activation function: jumprelu, topk or batchtopk. TopK divides target_l0 equally among the layers. BatchTopK is
    saved as JumpReLU."""
    skip: bool = False
    """Add a linear skip connection from each input to the same layer's output (transcoder and clt only)."""
    start: str | None = None
    """Trained or imported dictionary to initialise from. Its kind, size, model and layers become the defaults, as do
    the data settings and target_l0 of its run."""
    threshold: float = 1.5
    """Initial JumpReLU threshold. Inputs are scaled to unit variance per dimension."""
    bandwidth: float = 0.5
    """Width ε of the window around the threshold in which the step function has a gradient."""


@dataclass(frozen=True)
class SparsityConfig:
    """Section `sparsity`: the sparsity loss and dead feature revival."""

    penalty: Literal["l0", "tanh"] = "l0"
    """Sparsity loss. l0 is λ·L0; tanh is λ·Σ tanh(4·activation·‖decoder‖)."""
    control: Literal["target", "fixed", "ramp", "quadratic"] = "target"
    """Schedule of λ. target adjusts it by feedback to reach dictionary.target_l0; fixed keeps it constant; ramp
    increases it linearly from 0 over the run; quadratic uses the gradient of coefficient·(L0 − target)²/(2·target)."""
    coefficient: float = 1.0
    """Sparsity coefficient λ, or its initial value if sparsity.control is target. The reconstruction loss sums squared
    errors over layers and dimensions."""
    preactivation: float = 0.0
    """Coefficient of the loss Σ ReLU(threshold − pre-activation)·‖decoder‖. A nonzero value is slower, because it
    requires gradient tensors."""
    revive_after: float = 30.0
    """Inactivity after which a feature counts as dead, as a multiple of the mean interval between a feature's
    activations. A dead feature's bias is increased until it activates. 0 disables this."""


@dataclass(frozen=True)
class TrainConfig:
    """Section `train`: optimization, logging, checkpoints and numeric precision."""

    tokens: int = 2_000_000
    """Training tokens per dictionary, rounded up to a multiple of train.batch_size."""
    batch_size: int | None = None
    """Tokens per step, over all ranks. Default: 1,024; on a GPU, up to 4,096 if the run still has at least 1,000
    steps."""
    optimizer: Literal["damped", "adam"] = "damped"
    """damped is Adam adapted to sparse features, with row-wise state of about a fourteenth of the weights' size. adam
    is standard Adam, as in published recipes; its state is twice the weights' size, and it requires a low learning
    rate."""
    learning_rate: float | None = None
    """Peak learning rate of the decoder. Default with the damped optimizer: 0.13 / √(input width), multiplied by (250 /
    steps)^¼ above 250 steps."""
    warmup: float = 0.02
    """Fraction of the steps over which the learning rate increases from 0."""
    decay: float = 0.3
    """Fraction of the steps over which the learning rate decays to 0."""
    clip: float | None = None
    """Maximum gradient norm. Clipping is slower, because it requires gradient tensors."""
    eval_tokens: int = 32_768
    """Number of held-out tokens to evaluate on after training."""
    log_every: int = 20
    """Interval, in steps, between lines of metrics.jsonl."""
    checkpoint_every: int | None = None
    """Also save a checkpoint at every multiple of this step count."""
    checkpoint_minutes: float | None = None
    """Interval, in minutes, between checkpoints. Default: 1, or longer if necessary to keep checkpointing under 1/50 of
    the run time."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Training device. auto selects a GPU if one is available."""
    backend: Literal["auto", "cpu", "triton", "reference", "dense"] = "auto"
    """Kernel back end. auto selects it by device."""
    layer_groups: int | None = None
    """Number of groups of ranks that divide the layers. Default: the balanced mesh with the least traffic."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Data type of the buffer, caches, communication between ranks and the dictionary's matmul inputs. auto is bfloat16
    on a GPU."""
    state_dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Data type of the encoder and decoder weights and their optimizer moments. bfloat16 halves their memory and uses
    stochastic rounding. auto is bfloat16 on a GPU if train.batch_size is at least 1,024."""


@dataclass(frozen=True)
class WandbConfig:
    """Section `wandb`: logging to Weights & Biases."""

    project: str | None = None
    """Weights & Biases project to log the metrics to. Nothing is uploaded if it is unset."""
    mode: Literal["online", "offline"] = "online"
    """Weights & Biases mode. offline writes to RUN/wandb, for a later `wandb sync`."""


@dataclass(frozen=True)
class Config:
    """All settings of a training run, grouped in sections.

    A setting's dotted key, such as `train.tokens`, is also its YAML path and its flag. Create a validated config with
    `dictlearn.load_config`; the constructor neither parses nor validates. A config is immutable, and `override`
    returns a modified copy.

    Attributes:
        model: The language model and its hook points.
        data: The training corpus and its preprocessing.
        buffer: The activation shuffle buffer.
        dictionary: The architecture and initialisation of the dictionaries.
        sparsity: The sparsity loss and dead feature revival.
        train: Optimization, logging, checkpoints and numeric precision.
        wandb: Logging to Weights & Biases.
    """

    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    buffer: BufferConfig = field(default_factory=BufferConfig)
    dictionary: DictionaryConfig = field(default_factory=DictionaryConfig)
    sparsity: SparsityConfig = field(default_factory=SparsityConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    seed: int = 0
    """Random seed for the text order, line wrapping, shuffling and initial weights."""

    def override(self, settings: Mapping[str, Any]) -> "Config":
        """Return a copy with `settings` replaced.

        Args:
            settings: New values by dotted key, such as {"train.tokens": 1000}. They are not parsed or validated.
        """
        config = self
        for key, value in settings.items():
            section, _, name = key.partition(".")
            config = replace(config, **{section: replace(getattr(config, section), **{name: value}) if name else value})
        return config

    @property
    def batch_size(self) -> int:
        """Tokens per step: `train.batch_size`, or the CPU default if it is unset."""
        return self.train.batch_size or CPU_BATCH_SIZE

    @property
    def buffer_tokens(self) -> int:
        """The buffer size in tokens: `buffer.tokens`, or if it is unset the CPU default, at least one batch."""
        return self.buffer.tokens or max(CPU_BUFFER_TOKENS, self.batch_size)

    @property
    def step_count(self) -> int:
        """The number of training steps: `train.tokens` divided by `batch_size`, rounded up."""
        return -(-self.train.tokens // self.batch_size)

    @property
    def reuse(self) -> int:
        """The number of times that each activation is trained on: `buffer.reuse`, or 1 if it is unset."""
        return self.buffer.reuse or 1

    @property
    def source_batch_count(self) -> int:
        """The number of batches that the activation source must supply: `step_count` divided by `reuse`, rounded up."""
        return -(-self.step_count // self.reuse)

    @property
    def refill_tokens(self) -> int:
        """Tokens per buffer refill: a multiple of `batch_size`, balanced so that the last refill wastes few tokens."""
        refill_count = -(-self.source_batch_count // (self.buffer_tokens // self.batch_size))
        return -(-self.source_batch_count // refill_count) * self.batch_size


# Settings that change the result only through rounding, so a resumed run may change them.
OPERATIONAL_SETTINGS = (
    *("model.batch_size", "train.backend", "train.device", "train.layer_groups", "train.log_every"),
    *("train.checkpoint_every", "train.checkpoint_minutes", "wandb.project", "wandb.mode"),
)
DEVICE_SETTINGS = "train.batch_size", "buffer.tokens", "buffer.reuse"  # if unset, resolved when a run starts
MAX_REUSE, MAX_COUNT, MAX_SEED = 1000, 10**15, 2**63 - 1

_POSITIVE_SETTINGS = (
    "model.batch_size data.wrap_widths buffer.tokens buffer.reuse dictionary.features dictionary.target_l0 "
    "dictionary.nesting dictionary.threshold dictionary.bandwidth train.tokens train.batch_size train.learning_rate "
    "train.clip train.layer_groups train.log_every train.checkpoint_every train.checkpoint_minutes"
)
_FRACTION_SETTINGS = "data.wrap_share train.warmup train.decay"


def validate_setting(key: str, value: object) -> None:
    """Raise UserError if one parsed setting is out of range."""
    items = value if isinstance(value, list) else [value]
    if not items and key not in ("model.layers", "dictionary.target_l0", "dictionary.nesting"):
        raise UserError(f"{key} needs at least one value")
    if len(set(items)) < len(items) and key != "data.wrap_widths":
        raise UserError(f"{key} repeats a value: {value}")
    is_positive = key in _POSITIVE_SETTINGS.split()
    for number in (item for item in items if isinstance(item, int | float)):
        if number < 0 or (number == 0 and is_positive):
            raise UserError(f"{key} must be {'positive' if is_positive else '0 or more'}, not {number}")
        if number > (limit := MAX_SEED if "seed" in key else MAX_REUSE if key == "buffer.reuse" else MAX_COUNT):
            raise UserError(f"{key} must be at most {limit:.4g}, not {number:.4g}")
        if number > 1 and key in _FRACTION_SETTINGS.split():
            raise UserError(f"{key} is a fraction between 0 and 1, not {number}")


def validate_config(config: Config) -> None:
    """Raise UserError if the settings are inconsistent. The checks do not depend on the model."""
    if not config.dictionary.target_l0 and not config.dictionary.start:
        raise UserError("dictionary.target_l0 needs at least one value")
    if not config.data.source.strip():
        raise UserError("data.source is empty; expected a file, a directory, a glob or a Hub dataset")
    if max(config.dictionary.nesting, default=0) > max(config.dictionary.features):
        raise UserError(f"dictionary.nesting is {config.dictionary.nesting}, expected below dictionary.features")
    if config.data.context < 2:
        raise UserError(
            f"data.context must be at least 2, not {config.data.context}, because the first token is masked"
        )
    if config.buffer_tokens < config.batch_size:
        raise UserError(f"buffer.tokens={config.buffer_tokens} must be at least train.batch_size={config.batch_size}")
    if config.sparsity.preactivation and config.dictionary.activation != "jumprelu":
        raise UserError("sparsity.preactivation needs dictionary.activation jumprelu")
    if config.model.compare and config.dictionary.kind != "diff":
        raise UserError(f"model.compare is for dictionary.kind diff, not {config.dictionary.kind}")
