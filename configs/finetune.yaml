# Teach SmolLM2 (135 million parameters, a 270 MB download) the style of your own text:
#   tinygen train configs/finetune.yaml --set data.source=book.txt
# See docs/fine-tuning.md.
name: finetune
data:
  source: builtin:python-reference
model:
  pretrained: hf:HuggingFaceTB/SmolLM2-135M
train:
  minutes: 5
