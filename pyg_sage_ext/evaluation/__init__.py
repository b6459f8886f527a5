"""Probes, baselines, the report, and the generated demo graph."""
