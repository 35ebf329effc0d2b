"""What is wrong with a model, and what stands between it and a target."""
