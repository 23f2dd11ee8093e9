# How many clients does secure aggregation need before the sum stops leaking?
# Their text is all of one kind, so at the largest sizes a blind guess finds most tokens too.
rounds: 1
data: {max_records: 2400, held_out: 0.4, max_held_out: 1024}
defenses: {secure_aggregation: {sparse: {}}}
attacks: [embedding_tokens, {name: sequences, seconds: 120}]
eavesdrop: {clients: []}  # only the sum
sweep:
  clients.count: [2, 8, 32, 128]
  seed: [0, 1, 2]
