# A crosscoder on a model that recipes/control_model.py makes. See `make control`.
model:
  name: runs/control/model-made-for-the-purpose
data:
  source: runs/control/text.jsonl
  context: 128
  wrap_share: 1.0
buffer:
  reuse: 2
dictionary:
  features: [128]
  target_l0: 24
train:
  tokens: 1.2M
