# Does dropout protect a batch of one? Uses an attack and a strategy from files.
model: {task: classification, dropout: 0.1}
clients: {batch_size: 1}
strategy: {name: ../strategies/norm_clipping.py:NormClipping, max_norm: 0.5}
attacks:
  - sequences
  - {name: ../attacks/position_match.py:PositionMatch, min_cosine: 0.25}
