# A crosscoder on pythia-70m reading source code, for the families of indentation and bracket depth.
model:
  name: EleutherAI/pythia-70m
data:
  source: builtin:stdlib
buffer:
  reuse: 3
dictionary:
  features: 1024
  target_l0: 80
train:
  tokens: 900k
