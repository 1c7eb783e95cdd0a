# Teach distilgpt2 (82 million parameters, a 350 MB download) the style of your own text:
#   tinygen train configs/finetune-gpt2.yaml --set data.source=book.txt
# hf:openai-community/gpt2 is half as large again, and writes better. See docs/pretrained.md.
name: finetune-gpt2
data:
  source: builtin:python-reference
model:
  pretrained: hf:distilbert/distilgpt2
train:
  minutes: 5
