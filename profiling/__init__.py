"""Benchmarks and reports. Run each from the repository root, as `python -m profiling.<name>`."""
