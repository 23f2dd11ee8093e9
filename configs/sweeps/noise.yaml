# How much noise stops each attack? Far less than a useful ε needs.
rounds: 4
clients: {count: 2, batch_size: 8, lr: 0.4}
defenses: {dp_sgd: {clip: 1.0}}
reference: {clients.lr: 0.03}  # unclipped gradients are longer, and need a lower rate
attacks: [embedding_tokens, last_layer_tokens, {name: sequences, seconds: 60}]
eavesdrop: {rounds: [1], clients: [0]}
sweep:
  defenses.dp_sgd.noise_multiplier: [1.0e-5, 0.001, 0.005, 0.01, 0.02, 0.05, 0.4, 1]
  seed: [0, 1, 2]
