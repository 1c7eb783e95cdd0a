# For a CUDA GPU and about a megabyte of text: few, large steps, since at this size a step's time
# goes on launching kernels and not on arithmetic. For your own text, add --set data.source=FILE.
# For many megabytes, `tinygen train FILE --set train.minutes=10` sizes itself.
name: gpu
data:
  source: https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt
model:
  layers: 3
  width: 160
  seq_len: 512
train:
  device: cuda
  steps: 300
  batch_size: 12
  eval_every: 150
  compile: false  # it would take longer than the run
