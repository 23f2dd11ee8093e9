# How much noise stops each attack? Far less than a useful ε needs.
rounds: 3
clients: {count: 2}
defenses: {dp_sgd: {clip: 1.0}}
attacks: [embedding_tokens, last_layer_tokens, {name: sequences, seconds: 60}]
eavesdrop: {rounds: [1], clients: [0]}
sweep:
  defenses.dp_sgd.noise_multiplier: [1.0e-4, 0.003, 0.01, 0.03, 0.1, 0.3, 1]
  seed: [0, 1, 2]
