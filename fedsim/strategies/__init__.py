"""Flower strategies: finding one by name, and the eavesdropper that wraps any of them."""
