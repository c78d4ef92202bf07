# A weakly causal crosscoder on all 24 blocks of Pythia-410m, for one 80 GB GPU.
# Sized with --dry-run; it has not been run. Start it with
#   torchrun --nproc-per-node 1 recipes/train_wcc.py --config configs/pythia-410m.yaml --out runs/pythia-410m
model:
  name: EleutherAI/pythia-410m
  dtype: float32 # Pythia's attention logits are too large for bfloat16
data:
  source: HuggingFaceFW/fineweb
  subset: sample-10BT
  context: 1024
  wrap_share: 0.1
buffer:
  tokens: 262144
dictionary:
  features: 8192
  target_l0: 200
train:
  tokens: 1B
  batch_size: 4096
  device: cuda
  learning_rate: 2e-4
  eval_tokens: 262144
  log_every: 100
