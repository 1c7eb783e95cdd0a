"""What `auto` means: a pure function of the corpus, the given keys and the kind of device.

A budget of arithmetic is split between the model's size and the number of tokens it sees. A small
corpus caps both, and the more often it is repeated, the more is done to stop the model memorising
it. The constants are fitted to measurements; docs/configuration.md has the rule as a table.
"""

import math
from dataclasses import replace
from importlib.util import find_spec
from typing import TypeVar

from tinygen.config.schema import (
    Config,
    Device,
    ModelConfig,
    OptimizerName,
    Precision,
    TrainConfig,
    default_heads,
)
from tinygen.corpus.prepared import Corpus
from tinygen.corpus.tokens import Tokens
from tinygen.errors import UsageError
from tinygen.model.induction import MIN_CODE_SIZE, code_size
from tinygen.model.shape import MLP_RATIO, Shape
from tinygen.planning import memory
from tinygen.planning.plan import HARMLESS_EPOCHS, Plan, Recipe

T = TypeVar("T")

# What a modest device of each kind sustains. The default budget is DEFAULT_SECONDS of it.
FLOPS_PER_SECOND: dict[Device, float] = {"cpu": 5.5e10, "mps": 3e11, "cuda": 3e12}
DEFAULT_SECONDS = 80

# (layers, width), each about one and a half times the size of the last.
SIZES = (
    *((2, 32), (2, 48), (2, 64), (2, 80), (2, 96), (3, 96), (3, 112), (3, 128), (4, 128)),
    *((4, 160), (4, 192), (5, 224), (6, 256), (6, 320), (6, 384), (8, 448), (8, 512), (10, 640)),
    (12, 768),
)
TOKENS_SEEN_PER_PARAMETER = 4
PARAMETERS_PER_CORPUS_TOKEN = 4.5
SMALLEST_USEFUL_PARAMETERS = 40_000
MIN_STEPS = 100
VALIDATION_SHARE = 0.05  # of the arithmetic
LONG_ROW = 128  # tokens; enough to cut into windows, or to hold something worth copying
LONGEST_ROW = 512
SHORT_SHARE = 0.85  # of the steps
COMPILE_PAYS_FROM_FLOPS = 3e15
CPU_BF16_PAYS_FROM_FLOPS_PER_STEP = 1e9


def make_plan(config: Config, corpus: Corpus, device: Device, precision: Precision) -> Plan:
    """`precision` is the one asked for, or else the fastest that the device has."""
    shape = _shape(config.model, corpus, budget(config.train, device))
    copy_heads = _copy_heads(config.model, shape)
    if copy_heads:  # they match tokens in the slower half of the channels, which must barely turn
        shape = replace(shape, rotary_base=(2.0 * shape.seq_len) ** 2)
    return plan_around(shape, copy_heads, config, corpus, device, precision)


def budget(train: TrainConfig, device: Device) -> float:
    """In floating-point operations."""
    return FLOPS_PER_SECOND[device] * (60 * train.minutes if train.minutes else DEFAULT_SECONDS)


def plan_around(
    shape: Shape,
    copy_heads: int,
    config: Config,
    corpus: Corpus,
    device: Device,
    precision: Precision,
) -> Plan:
    train, tokens = config.train, len(corpus.train.ids)
    affordable = budget(train, device) / shape.flops_per_token
    tokens_seen = min(affordable, _useful_epochs(tokens) * tokens)
    batch_size = train.batch_size or batch_rows(tokens_seen, tokens, shape.seq_len)
    step_tokens = batch_size * shape.seq_len
    steps = train.steps or max(MIN_STEPS, int(round(tokens_seen / step_tokens, -1)))
    step_flops, steps_per_epoch = step_tokens * shape.flops_per_token, tokens / step_tokens

    optimizer = train.optimizer or "muon"
    muon_lr = min(0.05, 0.03 * (700 / steps) ** 0.25)  # a longer run can afford smaller steps
    lr, warmup_share, weight_decay = _rates(optimizer, muon_lr, shape, steps_per_epoch)
    short_share = SHORT_SHARE if shape.seq_len >= LONG_ROW and not corpus.train.records else 0
    repetition = _repetition(epochs=steps / steps_per_epoch)
    eval_every = train.eval_every or eval_interval(steps, step_tokens, corpus.val)
    is_tiny = device == "cpu" and step_flops < CPU_BF16_PAYS_FROM_FLOPS_PER_STEP

    recipe = Recipe(
        steps=steps,
        batch_size=batch_size,
        micro_batch_size=train.micro_batch_size or min(batch_size, memory.easy_rows(shape, device)),
        optimizer=optimizer,
        lr=train.lr or tidy(lr),
        muon_lr=train.muon_lr or tidy(muon_lr),
        warmup_steps=_given(train.warmup_steps, max(1, int(warmup_share * steps))),
        short_window_steps=_given(train.short_window_steps, int(short_share * steps)),
        weight_decay=_given(train.weight_decay, tidy(weight_decay)),
        bpe_dropout=_given(train.bpe_dropout, tidy(0.4 * repetition)),
        eval_every=eval_every,
        save_every=train.save_every or eval_every,
        device=device,
        precision=train.precision or ("fp32" if is_tiny else precision),
        compile=_given(train.compile, _compile_pays(device, steps * step_flops)),
    )
    # Dropout garbles what the copy heads match on, so with them it is used sparingly.
    dropout = _given(config.model.dropout, tidy((0.04 if copy_heads else 0.1) * repetition))
    return Plan(config, corpus, shape, shape.seq_len, dropout, copy_heads, recipe)


def _shape(model: ModelConfig, corpus: Corpus, flops: float) -> Shape:
    """The size nearest to what both the budget and the corpus can support."""
    affordable = math.sqrt(flops / (6 * TOKENS_SEEN_PER_PARAMETER))  # 6 FLOPs a parameter a token
    supported = SMALLEST_USEFUL_PARAMETERS + PARAMETERS_PER_CORPUS_TOKEN * len(corpus.train.ids)
    target = min(affordable, supported)
    seq_len = model.seq_len or _seq_len(corpus.train)
    heads = (
        model.heads if "heads" in model.model_fields_set else default_heads(corpus.summary.format)
    )

    def shape(layers: int, width: int) -> Shape:
        unit = 4 * heads
        width = model.width or max(1, round(width / unit)) * unit
        return Shape(
            arch=model.arch,
            vocab_size=corpus.tokenizer.vocab_size,
            seq_len=seq_len,
            layers=model.layers or layers,
            heads=heads,
            width=width,
            mlp_width=MLP_RATIO[model.arch] * width,
            rotary_base=4.0 * seq_len,  # any more, and the slowest channels would barely turn
        )

    if given_width := model.width:  # the depth that goes with it, whatever that comes to
        return shape(*min(SIZES, key=lambda size: abs(size[1] - given_width)))
    return min((shape(*size) for size in SIZES), key=lambda s: abs(math.log(s.parameters / target)))


def _copy_heads(model: ModelConfig, shape: Shape) -> int:
    has_room = code_size(shape) > 0
    if model.copy_heads is None:
        return shape.heads // 2 if has_room and shape.seq_len >= LONG_ROW else 0
    if model.copy_heads and not (has_room and model.copy_heads <= shape.heads):
        raise UsageError(
            f"model.copy_heads is {model.copy_heads}, which needs that many heads, the modern "
            f"architecture, 2 layers, a width of {8 * MIN_CODE_SIZE} and {2 * MIN_CODE_SIZE} "
            "channels a head. Enlarge the model, or set it to auto or 0."
        )
    return model.copy_heads


def _useful_epochs(tokens: int) -> float:
    """A tiny model on a tiny corpus is short of steps long before it is short of text."""
    return _clamp(6000 / math.sqrt(tokens), HARMLESS_EPOCHS, 100)


def record_seq_len(tokens: Tokens) -> int:
    longest = int(tokens.lengths().max())
    return int(_clamp(32 * math.ceil(longest / 32), 32, LONGEST_ROW))


def _seq_len(tokens: Tokens) -> int:
    if tokens.records:
        return record_seq_len(tokens)
    power_of_two = 2 ** round(math.log2(1.6 * math.sqrt(len(tokens.ids))))
    return int(_clamp(power_of_two, 32, LONGEST_ROW))


def batch_rows(tokens_seen: float, corpus_tokens: int, seq_len: int) -> int:
    """Batch and steps grow together. A small corpus learns better from more, noisier steps."""
    step_tokens = min(1.7 * math.sqrt(tokens_seen), 4 * math.sqrt(corpus_tokens))
    return max(2, round(_clamp(step_tokens, 256, 32_768) / seq_len))


def _rates(
    optimizer: OptimizerName, muon_lr: float, shape: Shape, steps_per_epoch: float
) -> tuple[float, float, float]:
    """AdamW's rate, the share of the steps that warm up, and the weight decay."""
    if optimizer == "adamw":
        return min(0.005, 0.5 / shape.width), 0.1, 0.2
    # At this decay, what a weight has learnt fades in about an epoch unless it is seen again.
    return 0.4 * muon_lr, 0.02, _clamp(0.8 / (muon_lr * steps_per_epoch), 0.05, 1.5)


def _repetition(epochs: float) -> float:
    """How hard to regularise: not at all until 6 epochs, 1 at 24, and at most 1.5."""
    level = math.log(epochs / HARMLESS_EPOCHS, 6)
    return min(level, 1.5) if epochs > 1.5 * HARMLESS_EPOCHS else 0.0


def eval_interval(steps: int, step_tokens: int, val: Tokens | None, least: int = 2) -> int:
    cost_in_steps = len(val.ids) / step_tokens / 3 if val else 1  # it has no backward pass
    times = _clamp(int(VALIDATION_SHARE * steps / cost_in_steps), least, 20)
    return max(10, math.ceil(steps / times))


def _compile_pays(device: Device, flops: float) -> bool:
    return device == "cuda" and flops > COMPILE_PAYS_FROM_FLOPS and find_spec("triton") is not None


def _given(value: T | None, default: T) -> T:
    """For the settings whose zero or false is a choice."""
    return default if value is None else value


def _clamp(value: float, low: float, high: float) -> float:
    return max(low, min(value, high))


def tidy(value: float) -> float:
    """Two significant digits, for a config that people read."""
    return float(f"{value:.2g}")
