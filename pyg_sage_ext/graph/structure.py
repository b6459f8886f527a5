"""Features for a graph that has none, from each node's degree in the graph that is visible."""

import torch
from torch import Tensor

NUM_FEATURES = 17


def compute_structural_features(degree: Tensor) -> Tensor:
    """Return `[num_nodes, 17]`: `log2(1 + degree)`, and its linear interpolation over 16 bins."""
    log_degree = degree.float().log1p().div(torch.tensor(2.0).log())[:, None]
    bins = torch.arange(NUM_FEATURES - 1, device=degree.device)
    return torch.cat([log_degree, (1 - (log_degree.clamp(max=bins[-1]) - bins).abs()).relu()], 1)
