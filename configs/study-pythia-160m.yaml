# Early and late blocks of pythia-160m, on prose and on repeated sentences. docs/results.md has the commands.
model:
  name: EleutherAI/pythia-160m
  layers: [1, 3, 5, 8, 10, 11]
data:
  source: runs/text/training.jsonl
  wrap_share: 1.0
buffer:
  reuse: 4
dictionary:
  features: [256, 1024]
  target_l0: 60
train:
  tokens: 900k
  eval_tokens: 8k
