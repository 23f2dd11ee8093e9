# Do the two defenses work together? The noise here is cryptographic, so no two runs are alike.
defenses:
  dp_sgd: {epsilon: 8, delta: 1.0e-5, clip: 1.0, noise: cryptographic}
  secure_aggregation: {threshold: 2}
