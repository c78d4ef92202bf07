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
  tokens: 65536
  reuse: 1
dictionary:
  kind: wcc
  features:
  - 48
  nesting: []
  target_l0:
  - 6.0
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
  tokens: 38400
  batch_size: 128
  optimizer: damped
  learning_rate: null
  warmup: 0.02
  decay: 0.3
  clip: null
  eval_tokens: 0
  log_every: 1
  checkpoint_every: null
  checkpoint_minutes: null
  device: cpu
  backend: dense
  dtype: auto
  state_dtype: float32
wandb:
  project: null
  mode: online
seed: 0
