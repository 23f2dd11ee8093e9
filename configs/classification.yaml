# Does a classifier leak too, with many skewed clients and a few sampled each round?
rounds: 20
model: {task: classification}
data: {dirichlet: 1.0}
clients: {count: 10, fraction: 0.4}
attacks: [embedding_tokens, sequences]
eavesdrop: {rounds: [1, 10, 20]}
