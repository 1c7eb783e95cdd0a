# About a minute on two cores, with nothing to download. To train on your own text, change
# data.source. Every key is described in docs/configuration.md.
data:
  source: builtin:python-reference
tokenizer:
  kind: bpe
model:
  heads: 4
  seq_len: 128
train:
  steps: auto
