# A weakly causal crosscoder on all 26 blocks of Gemma-2-2B, for eight 80 GB GPUs.
# Sized with --dry-run; it has not been run. Start it with
#   torchrun --nproc-per-node 8 recipes/train_wcc.py --config configs/gemma-2-2b.yaml --out runs/gemma-2-2b
model:
  name: google/gemma-2-2b
  dtype: bfloat16
data:
  source: HuggingFaceFW/fineweb
  subset: sample-10BT
  context: 1024
  wrap_share: 0.1
buffer:
  tokens: 524288
dictionary:
  features: 16384
  target_l0: 200
train:
  tokens: 1B
  batch_size: 4096
  device: cuda
  learning_rate: 2e-4
  eval_tokens: 524288
  log_every: 100
