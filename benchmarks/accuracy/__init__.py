"""Scores and training times beside baselines: `python -m benchmarks.accuracy`."""
