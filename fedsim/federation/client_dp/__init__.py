"""Differential privacy for whole clients: noised by the server, or by clients under masks."""
