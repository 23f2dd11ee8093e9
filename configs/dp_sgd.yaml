# What does DP-SGD stop, and what does it cost? Compare with leak.yaml. The run picks a batch size and a rate.
defenses:
  dp_sgd: {epsilon: 8, delta: 1.0e-5, clip: 1.0}
