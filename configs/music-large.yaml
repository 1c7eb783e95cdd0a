# The textbook music Transformer. It wants a GPU and thousands of pieces; a CPU takes steps, slowly.
#   tinygen train configs/music-large.yaml --set data.source=my-midi/
name: music-large
data:
  source: ../data/midi/
  format: midi
  transpose: 3
model:
  layers: 6
  heads: 8
  width: 512
  seq_len: 2048
  dropout: 0.1
train:
  steps: 10000
  batch_size: 8
