"""PyTorch modules, programs and transformers models as a source, and PyTorch code as a target."""
