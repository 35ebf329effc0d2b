"""Source code with a `load()`, as `save("net.py")` writes it."""
