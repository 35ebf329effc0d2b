"""What a GPU, an NPU or a microcontroller makes of a file: by rules, and by each one's own software."""
