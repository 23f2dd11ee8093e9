# What stops a server that crafts the weights? It sends everyone the same, so bound masks do not.
rounds: 1
clients: {count: 4, batch_size: 8}
strategy: decepticon
attacks: [decepticon]
reference: false
sweep:
  Defense:
    None: {}
    Secure aggregation: {defenses: {secure_aggregation: {bind_to_model: false}}}
    Masks bound to the model: {defenses: secure_aggregation}
    Weight check: {defenses: plausible_weights}
    DP-SGD: {defenses: {dp_sgd: {epsilon: 8}}}
