"""PyTorch source code from a lowered graph. Nothing here imports PyTorch."""
