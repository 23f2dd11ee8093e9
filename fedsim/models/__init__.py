"""Loading models, and one adapter for each family."""
