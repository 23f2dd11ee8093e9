"""Attacks that recover which tokens were used, without their order."""
