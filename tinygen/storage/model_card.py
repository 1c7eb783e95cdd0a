"""The README.md of an exported model. It is for sharing, so it names no file of the user's."""

import re

import yaml

from tinygen import phrases
from tinygen.corpus.tokenizer import Tokenizer
from tinygen.model.shape import Shape
from tinygen.storage.checkpoint import Manifest
from tinygen.storage.model_config import CLASSES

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
    """`base` is the OWNER/NAME of the hub model that this one is, or was fine-tuned from."""
    metadata = {"library_name": "transformers", "pipeline_tag": "text-generation"}
    origin = "trained with tinygen" if trained else "exported with tinygen"
    if base:
        metadata["base_model"] = base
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


def _scores(trained: Manifest) -> dict[str, str]:
    scores = {
        "Held-out loss, nats per token": trained.val_loss,
        "Held-out bits per byte": trained.val_bits_per_byte,
        "Held-out share of unknown tokens": trained.val_unknown_rate,
    }
    known = {label: f"{score:.3f}" for label, score in scores.items() if score is not None}
    return {"Training steps": f"{trained.step:,}"} | known
