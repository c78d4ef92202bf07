# Model diffing: one crosscoder over a base model and its instruction-tuned version. See docs/diffing.md.
# Give it chats, where they differ: --data.source FILE, such as that of recipes/sample_chats.py.
model:
  name: HuggingFaceTB/SmolLM2-135M
  compare: HuggingFaceTB/SmolLM2-135M-Instruct
  layers: [20]
buffer:
  reuse: 6
dictionary:
  kind: diff
  features: 2048
  target_l0: 40
sparsity:
  penalty: tanh # a cost on decoder norm lets a feature drop the model that it does not need
train:
  tokens: 540k
  eval_tokens: 8k
