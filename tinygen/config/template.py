"""The starter config that `tinygen init` writes."""

import yaml

TEMPLATE = """\
# Train with `tinygen train config.yaml`. Only data.source is needed:
# `auto` values are chosen to suit the corpus.
data:
  # A file, folder, glob or URL, or a list of them. Relative to this file.
  {source}
  format: auto      # by extension; or text, lines (one record a line), csv, jsonl
  field: text       # for csv and jsonl: the column or key that holds the text
tokenizer:
  kind: bpe         # or char, word
model:
  heads: 4
  seq_len: auto     # how many tokens the model sees at once
  layers: auto
  width: auto
train:
  steps: auto       # or replace this line with, say, `minutes: 10`
"""


def starter_config(source: str) -> str:
    line = yaml.safe_dump({"source": source}, allow_unicode=True, width=10_000).strip()
    return TEMPLATE.format(source=line)
