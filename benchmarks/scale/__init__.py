"""Time and private memory on large generated graphs: `python -m benchmarks.scale`. Needs Linux."""
