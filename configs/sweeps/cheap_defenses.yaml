# Do cheap defenses work? None gives a guarantee, so DP-SGD is here to compare with.
rounds: 5
clients: {count: 2, batch_size: 8}
attacks: [embedding_tokens, {name: sequences, seconds: 60}]
eavesdrop: {rounds: [1], clients: [0]}
sweep:
  defenses:
    - {}
    - frozen_embeddings
    - top_k: {keep: 0.1}
    - top_k: {keep: 0.01}
    - quantize: {bits: 4}
    - quantize: {bits: 1}
    - gaussian_noise: {std: 1.0e-4}
    - gaussian_noise: {std: 1.0e-3}
    - dp_sgd: {epsilon: 8}
  seed: [0, 1, 2]
