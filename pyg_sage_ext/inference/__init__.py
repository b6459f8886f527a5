"""Exact inference: layer by layer on a fixed graph, and incrementally on a live one."""
