"""Engines: each supplies the `Grid` on which the same two apps run."""
