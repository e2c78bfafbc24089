"""Sparse checkpoints of very large runs, and how long they take to mount."""
