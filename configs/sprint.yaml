# A first model in a few seconds: one small block, short rows and high rates. It is tuned on Tiny
# Shakespeare (see shakespeare.yaml). For your own text, add --set data.source=FILE.
name: sprint
data:
  source: https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt
tokenizer:
  vocab_size: 3072
model:
  layers: 1
  width: 32
  seq_len: 16
train:
  steps: 80
  batch_size: 64
  lr: 0.05
  muon_lr: 0.05
  eval_every: 1000  # only at the end
