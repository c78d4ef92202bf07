# Transcoders of late MLPs of pythia-410m, in search of break predictors. The text is as in study-pythia-160m.yaml.
model:
  name: EleutherAI/pythia-410m
  layers: [16, 19, 21, 23]
data:
  source: runs/text/training.jsonl
  wrap_share: 1.0
  wrap_widths: [20, 25, 30, 35, 40, 50, 60, 70, 80, 100, 120] # narrow lines put more tokens near line ends
buffer:
  reuse: 4
dictionary:
  kind: transcoder
  features: 1024
  target_l0: 100
train:
  tokens: 1M
  eval_tokens: 4k
