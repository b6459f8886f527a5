"""The defaults of `fit` for each task. They follow the graph's properties, never its name."""
