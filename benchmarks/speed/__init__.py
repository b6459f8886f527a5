"""Times this package and its peers side by side: `python -m benchmarks.speed`."""
