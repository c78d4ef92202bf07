# A weakly causal crosscoder on all 36 blocks of Qwen3-4B, for eight 80 GB GPUs.
# Sized with --dry-run; it has not been run. Start it with
#   torchrun --nproc-per-node 8 recipes/train_wcc.py --config configs/qwen3-4b.yaml --out runs/qwen3-4b
model:
  name: Qwen/Qwen3-4B
  dtype: bfloat16
data:
  source: HuggingFaceFW/fineweb
  subset: sample-10BT
  context: 1024
  wrap_share: 0.1
buffer:
  tokens: 262144
dictionary:
  features: 12288
  target_l0: 200
train:
  tokens: 1B
  batch_size: 4096
  device: cuda
  learning_rate: 2e-4
  eval_tokens: 262144
  log_every: 100
