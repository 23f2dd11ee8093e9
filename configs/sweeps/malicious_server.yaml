# Can a server that sends clients different weights take one update out of a secure sum?
# It reads all of client 0's sentences, a quarter of the round's, unless masks are bound to the model.
rounds: 1
clients: {count: 4}
strategy: {name: ../../strategies/isolate.py:Isolate, victim: 0}
attacks: [sequences]
eavesdrop: {clients: []}  # only the sum
sweep:
  defenses.secure_aggregation.bind_to_model: [false, true]
