"""halfstep against its peers on one GPU, on models that people train: `python -m benchmarks.gpu --help`."""
