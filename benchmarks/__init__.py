"""Times torchconv beside stock PyTorch. Run `python -m benchmarks --help`."""
