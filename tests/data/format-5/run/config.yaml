model:
  name: ''
  revision: null
  layers: []
  reads: null
  writes: null
  compare: null
  dtype: float32
  products: auto
  batch_size: null
data:
  source: builtin:sotu
  subset: null
  revision: null
  split: train
  column: null
  chat_tokens: all
  context: 256
  wrap_share: 0.0
  wrap_widths:
  - 15
  - 20
  - 25
  - 30
  - 35
  - 40
  - 45
  - 50
  - 55
  - 60
  - 65
  - 70
  - 75
  - 80
  - 85
  - 90
  - 95
  - 100
  - 105
  - 110
  - 115
  - 120
  - 125
  - 130
  - 135
  - 140
  - 145
  - 150
buffer:
  tokens: 64
  reuse: 1
dictionary:
  kind: wcc
  features:
  - 8
  nesting: []
  target_l0:
  - 3.0
  seeds:
  - 0
  activation: jumprelu
  skip: false
  start: null
  threshold: 1.5
  bandwidth: 0.5
sparsity:
  penalty: l0
  control: target
  coefficient: 1.0
  preactivation: 0.0
  revive_after: 30.0
train:
  tokens: 256
  batch_size: 32
  optimizer: damped
  learning_rate: null
  warmup: 0.02
  decay: 0.3
  clip: null
  eval_tokens: 32768
  log_every: 2
  checkpoint_every: 4
  checkpoint_minutes: null
  device: cpu
  backend: auto
  dtype: auto
  state_dtype: float32
wandb:
  project: null
  mode: online
seed: 0
