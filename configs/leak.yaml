# What does the server read when nothing defends the clients?
seed: 0
rounds: 3
model: {name: tiny, task: causal_lm, dropout: 0.0}
data: {source: messages, max_tokens: 64}
clients: {count: 3, local_steps: 1, optimizer: sgd}  # batch_size (8) and lr suit the model, and any DP
strategy: fedavg
attacks: [embedding_tokens, last_layer_tokens, sequences]
