# Anthropic's January 2025 recipe, as far as summaries of it and other trainers' code give it. It is meant for runs
# of billions of tokens. Its wide window and its clipping both make a step slower than the defaults do.
model:
  name: EleutherAI/pythia-70m
data:
  source: monology/pile-uncopyrighted
dictionary:
  features: 4096
  target_l0: 100 # sets only the initial firing rate, since the ramp sets λ
  threshold: 1.105 # e^0.1
  bandwidth: 2
sparsity:
  penalty: tanh
  control: ramp
  coefficient: 10
  preactivation: 3e-6
  revive_after: 0
train:
  tokens: 1B
  batch_size: 4096
  optimizer: adam
  learning_rate: 2e-4
  warmup: 0
  decay: 0.2
  clip: 1
