# The textbook generator: GPT-2's architecture over whole words, trained with AdamW.
name: classic
data:
  source: builtin:python-reference
tokenizer:
  kind: word
model:
  arch: gpt2
  layers: 3
  heads: 4
  width: 256
  seq_len: 128
  dropout: 0.1
train:
  optimizer: adamw
