# The example of docs/diffing.md: pythia-14m against the fine-tune that recipes/plant_change.py writes.
model:
  name: EleutherAI/pythia-14m
  compare: runs/planted/model
  layers: [3]
data:
  source: runs/planted/text.jsonl
  context: 64
buffer:
  reuse: 6
dictionary:
  kind: diff
  features: 1024
  target_l0: 16
train:
  tokens: 600k
  batch_size: 1024
  eval_tokens: 4k
