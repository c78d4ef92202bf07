# An autoencoder on the output of GPT-2's block 6, on text that recipes/dated_text.py selects to be rich in months.
model:
  name: openai-community/gpt2
  layers: [6]
data:
  source: runs/dated/training.jsonl
  context: 128
buffer:
  reuse: 10
dictionary:
  kind: sae
  features: 2048
  target_l0: 16
train:
  tokens: 2M
  eval_tokens: 8k
