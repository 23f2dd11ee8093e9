# FlowerTune's recipe for federated instruction tuning, cut to fit two cores.
# Your own data: --set data.source=alpaca.json
seed: 0
rounds: 4
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32  # bfloat16 is faster on a GPU, and far slower on many laptops
  lora: {rank: 32, alpha: 64, dropout: 0.075}  # on peft's default targets, q_proj and v_proj
data:
  source: instructions
  prompt: "{instruction}\n{input}"
  response: output
  template: chat
  loss: response
  max_tokens: 128
  max_records: 340  # so that the four rounds make two epochs
  max_held_out: 16
clients:
  count: 3
  optimizer: adamw
  lr: 5.0e-5
  schedule: cosine
  min_lr: 1.0e-6
  weight_decay: 0
  max_grad_norm: 1.0
  local_steps: 10
  batch_size: 4
attacks:
  - {name: sequences, seconds: 90}  # for each of the twelve uploads. More time reads more
  - membership_update
