"""Copies a float32 file with smaller weights and integer kernels: by a plan, or as its source has them."""
