# Can a model learn under DP-SGD at ε = 8? With large batches and a rate that suits the clip, yes.
rounds: 5
data: {max_records: 3000}
clients: {count: 3, batch_size: 64, local_steps: 3, lr: 0.6}
defenses:
  dp_sgd: {epsilon: 8, delta: 1.0e-5, clip: 1.0}
reference: {clients.lr: 0.03}  # unclipped gradients are longer, and would diverge at 0.6
attacks: [embedding_tokens]
eavesdrop: {rounds: [1], keep: none}
