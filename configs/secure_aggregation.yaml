# Masks hide each update. Does their sum still leak?
defenses:
  secure_aggregation: {threshold: 2}
