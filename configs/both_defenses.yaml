# Do the two defenses work together?
defenses:
  dp_sgd: {epsilon: 8, delta: 1.0e-5, clip: 1.0}
  secure_aggregation: {threshold: 2}
