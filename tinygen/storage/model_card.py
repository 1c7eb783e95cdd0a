"""The README.md of an exported model. It is for sharing, so it names no file of the user's."""

import re
from pathlib import Path

import yaml

from tinygen import phrases
from tinygen.corpus.tokenizer import Tokenizer
from tinygen.model.shape import Shape
from tinygen.storage.checkpoint import Checkpoint, Manifest
from tinygen.storage.model_config import CLASSES
from tinygen.storage.model_folder import CARD_FILE

UNNAMED_BASE = "another model"
CARD = """\
---
{metadata}---

# {title}

A decoder-only transformer, {origin}.
It writes {writes}.
It does not follow instructions, and it may repeat passages of what it was trained on.

| | |
|---|---|
{table}

## Use

`MODEL` is this folder, or its name on the Hugging Face Hub (for tinygen, `hf:OWNER/NAME`).

```sh
tinygen sample MODEL --prompt "{prompt}"
```

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL)
inputs = tokenizer("{prompt}", return_tensors="pt")
ids = model.generate(**inputs, max_new_tokens=None, max_length={length})
print(tokenizer.decode(ids[0], skip_special_tokens=True))
```
"""


def model_card(
    name: str, shape: Shape, tokenizer: Tokenizer, trained: Manifest | None, base: str | None
) -> str:
    """`base` is the hub model that this one is or descends from, or UNNAMED_BASE."""
    metadata = {"library_name": "transformers", "pipeline_tag": "text-generation"}
    origin = "trained with tinygen" if trained else "exported with tinygen"
    if base and base != UNNAMED_BASE:
        metadata["base_model"] = base
    if base:
        origin += f" from {base}, whose licence applies"
    rows = {
        "Architecture": f"`{CLASSES[shape.arch]}`",
        "Parameters": f"{shape.parameters:,}",
        "Layers, heads, width": f"{shape.layers}, {shape.heads}, {shape.width}",
        "Context": phrases.count(shape.seq_len, "token"),
        "Vocabulary": phrases.count(tokenizer.vocab_size, "token"),
    } | (_scores(trained) if trained else {})
    writes = "one record at a time" if tokenizer.records else "running text"
    return CARD.format(
        metadata=yaml.safe_dump(metadata | {"tags": ["tinygen"]}),
        title=re.sub(r"[^\w .-]+", " ", name),  # nothing that Markdown would act on
        origin=origin,
        writes="music, as performance events" if tokenizer.music else writes,
        table="\n".join(f"| {label} | {value} |" for label, value in rows.items()),
        prompt="" if tokenizer.records else "this is a",
        length=min(shape.seq_len, 100),
    )


def base_of(folder: Path) -> str | None:
    """What a checkpoint, or a folder's card, says that the model was fine-tuned from."""
    if manifest := Checkpoint(folder).manifest:
        return manifest.base_model
    card = (folder / CARD_FILE).read_bytes() if (folder / CARD_FILE).is_file() else b""
    named = re.search(rb"(?m)^base_model: *([\w-]+/[\w.-]+)\s*$", card)
    return named[1].decode() if named else UNNAMED_BASE if UNNAMED_BASE.encode() in card else None


def _scores(trained: Manifest) -> dict[str, str]:
    scores = {
        "Held-out loss, nats per token": trained.val_loss,
        "Held-out bits per byte": trained.val_bits_per_byte,
        "Held-out share of unknown tokens": trained.val_unknown_rate,
    }
    known = {label: f"{score:.3f}" for label, score in scores.items() if score is not None}
    return {"Training steps": f"{trained.step:,}"} | known
