"""Times the kernels that LiteRT runs, and traces them to operators."""
