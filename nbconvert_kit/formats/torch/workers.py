"""The process in which generated code runs."""

from nbconvert_kit.workers.process import Worker

PYTORCH = Worker("PyTorch", "formats.torch.code_worker", {"CUDA_VISIBLE_DEVICES": ""})
