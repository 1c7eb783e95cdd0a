"""What `auto` means: a pure function of the corpus, the given keys and the kind of device.

A budget of arithmetic is split between the model's size and the number of tokens it sees. A small
corpus caps both, since past some point a model only memorises it. docs/configuration.md has more.
"""

import math
from importlib.util import find_spec
from typing import TypeVar

from tinygen.config.schema import Config, Device, ModelConfig, Precision
from tinygen.corpus.prepared import Corpus
from tinygen.corpus.tokens import Tokens
from tinygen.model.shape import MLP_RATIO, Shape
from tinygen.training import memory
from tinygen.training.plan import Plan, Recipe

T = TypeVar("T")

# What a modest device of each kind sustains. The default budget is DEFAULT_SECONDS of it.
FLOPS_PER_SECOND: dict[Device, float] = {"cpu": 5.5e10, "mps": 3e11, "cuda": 3e12}
DEFAULT_SECONDS = 85
TOKENS_PER_STEP: dict[Device, int] = {"cpu": 2048, "mps": 4096, "cuda": 16_384}
TEXT_SEQ_LEN: dict[Device, int] = {"cpu": 128, "mps": 128, "cuda": 256}

# (layers, width), each about one and a half times the size of the last.
SIZES = (
    *((2, 32), (2, 48), (2, 64), (2, 80), (2, 96), (3, 96), (3, 112), (3, 128), (3, 160)),
    *((4, 176), (4, 208), (5, 240), (6, 272), (6, 320), (6, 384), (8, 448), (8, 512), (10, 640)),
    (12, 768),
)
TOKENS_SEEN_PER_PARAMETER = 2
PARAMETERS_PER_CORPUS_TOKEN = 3
SMALLEST_USEFUL_PARAMETERS = 40_000
MIN_STEPS = 100
STEPS_WORTH_HAVING = 400  # a small corpus gets a smaller batch rather than fewer steps
VALIDATION_SHARE = 0.05  # of the arithmetic
COMPILE_PAYS_FROM_FLOPS = 3e15


def make_plan(config: Config, corpus: Corpus, device: Device, precision: Precision) -> Plan:
    train, tokens = config.train, len(corpus.train.ids)
    budget = FLOPS_PER_SECOND[device] * (60 * train.minutes if train.minutes else DEFAULT_SECONDS)
    shape = _shape(config.model, corpus, device, budget)

    tokens_seen = min(budget / shape.flops_per_token, _useful_epochs(tokens) * tokens)
    step_tokens = _clamp(tokens_seen / STEPS_WORTH_HAVING, 256, TOKENS_PER_STEP[device])
    batch_size = train.batch_size or max(2, round(step_tokens / shape.seq_len))
    step_tokens = batch_size * shape.seq_len
    steps = train.steps or max(MIN_STEPS, int(round(tokens_seen / step_tokens, -1)))
    eval_every = train.eval_every or _eval_every(steps, step_tokens, corpus.val)
    optimizer = train.optimizer or "muon"
    flops = steps * step_tokens * shape.flops_per_token

    recipe = Recipe(
        steps=steps,
        batch_size=batch_size,
        micro_batch_size=train.micro_batch_size or min(batch_size, memory.easy_rows(shape, device)),
        optimizer=optimizer,
        lr=train.lr or _adamw_rate(optimizer == "muon", shape),
        muon_lr=train.muon_lr or 0.025,
        warmup_steps=_given(
            train.warmup_steps, max(1, steps // (50 if optimizer == "muon" else 10))
        ),
        weight_decay=_given(train.weight_decay, 0.2),
        eval_every=eval_every,
        save_every=train.save_every or eval_every,
        device=device,
        precision=precision,
        compile=_given(train.compile, _compile_pays(device, flops)),
    )
    epochs = steps * step_tokens / tokens
    dropout = _given(config.model.dropout, 0.1 if epochs > 4 else 0.0)
    return Plan(config, corpus, shape, dropout, recipe)


def _shape(model: ModelConfig, corpus: Corpus, device: Device, budget: float) -> Shape:
    """The size nearest to what both the budget and the corpus can support."""
    affordable = math.sqrt(budget / (6 * TOKENS_SEEN_PER_PARAMETER))  # 6 FLOPs a parameter a token
    supported = SMALLEST_USEFUL_PARAMETERS + PARAMETERS_PER_CORPUS_TOKEN * len(corpus.train.ids)
    target = min(affordable, supported)
    seq_len = model.seq_len or _seq_len(corpus.train, device)

    def shape(layers: int, width: int) -> Shape:
        unit = 4 * model.heads
        width = model.width or max(1, round(width / unit)) * unit
        return Shape(
            arch=model.arch,
            vocab_size=corpus.tokenizer.vocab_size,
            seq_len=seq_len,
            layers=model.layers or layers,
            heads=model.heads,
            width=width,
            mlp_width=MLP_RATIO[model.arch] * width,
        )

    if given_width := model.width:  # the depth that goes with it, whatever that comes to
        return shape(*min(SIZES, key=lambda size: abs(size[1] - given_width)))
    return min((shape(*size) for size in SIZES), key=lambda s: abs(math.log(s.parameters / target)))


def _useful_epochs(tokens: int) -> float:
    """A tiny model on a tiny corpus is short of steps long before it is short of text."""
    return max(4, 2300 / math.sqrt(tokens))


def _seq_len(tokens: Tokens, device: Device) -> int:
    if tokens.records:
        longest = int(tokens.lengths().max())
        return int(_clamp(32 * math.ceil(longest / 32), 32, 2 * TEXT_SEQ_LEN[device]))
    power_of_two = 2 ** int(math.log2(math.sqrt(len(tokens.ids))))
    return int(_clamp(power_of_two, 32, TEXT_SEQ_LEN[device]))


def _adamw_rate(beside_muon: bool, shape: Shape) -> float:
    """Beside Muon it trains only embeddings and norms, which take a high rate at any width."""
    return 0.008 if beside_muon else round(min(0.005, 0.5 / shape.width), 5)


def _eval_every(steps: int, step_tokens: int, val: Tokens | None) -> int:
    cost_in_steps = len(val.ids) / step_tokens / 3 if val else 1  # it has no backward pass
    times = _clamp(int(VALIDATION_SHARE * steps / cost_in_steps), 2, 20)
    return max(10, math.ceil(steps / times))


def _compile_pays(device: Device, flops: float) -> bool:
    return device == "cuda" and flops > COMPILE_PAYS_FROM_FLOPS and find_spec("triton") is not None


def _given(value: T | None, default: T) -> T:
    """For the settings whose zero or false is a choice."""
    return default if value is None else value


def _clamp(value: float, low: float, high: float) -> float:
    return max(low, min(value, high))
