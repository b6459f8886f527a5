"""Mini-batches, neighbour sampling, walks, negatives, and the PyG loaders."""
