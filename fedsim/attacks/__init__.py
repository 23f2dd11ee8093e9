"""Attacks: from what a server sees to guesses about private text."""
