# A crosscoder of pythia-410m's late blocks, in search of break predictors. docs/results.md has the commands.
model:
  name: EleutherAI/pythia-410m
  layers: [16, 19, 21, 23]
data:
  source: runs/text/first-half.jsonl
  wrap_share: 1.0
  wrap_widths: [20, 25, 30, 35, 40, 45, 50, 55, 60] # narrow lines put more tokens near line ends
buffer:
  reuse: 5
dictionary:
  features: 1024
  target_l0: 60
train:
  tokens: 600k
  eval_tokens: 2k
