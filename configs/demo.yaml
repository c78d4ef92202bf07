# Two weakly causal crosscoders on all six blocks of pythia-70m, in a few minutes on two CPU cores.
model:
  name: EleutherAI/pythia-70m
data:
  source: builtin:sotu
  wrap_share: 1.0 # wrapped text alone favours line-breaking features; the large configs use 0.1
buffer:
  reuse: 3
dictionary:
  kind: wcc
  features: [256, 1024]
  target_l0: 80
train:
  tokens: 900k
