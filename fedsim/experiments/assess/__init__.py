"""`fedsim assess`: recording someone's own training, and making a run folder of it."""
