"""Defenses: their mathematics, with nothing of Flower."""
