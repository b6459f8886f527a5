"""The block path on a graph with several node types."""

import pytest
import torch
from torch_geometric import nn as pyg
from torch_geometric.data import HeteroData

from pyg_sage_ext import MeanSAGEConv
from pyg_sage_ext.graph.pyg import from_pyg
from pyg_sage_ext.nn.layer import EncoderLayer, LayerStack
from pyg_sage_ext.sampling.batch import MiniBatch
from pyg_sage_ext.sampling.neighbor import SamplingConfig, sample_subgraph
from tests.helpers import make_random_edges

COUNTS = {"user": 12, "item": 9}
EDGE_TYPES = [("user", "buys", "item"), ("item", "sold", "user"), ("user", "knows", "user")]


@pytest.mark.parametrize("seed_type", COUNTS)
def test_typed_blocks_equal_hetero_conv_on_the_whole_graph(seed_type, backend):
    data = HeteroData({name: {"x": torch.randn(count, 4)} for name, count in COUNTS.items()})
    for edge_type in EDGE_TYPES:
        data[edge_type].edge_index = make_random_edges(
            COUNTS[edge_type[0]], COUNTS[edge_type[2]], 20
        )
    convs = [{edge_type: MeanSAGEConv(4, 4) for edge_type in EDGE_TYPES} for _ in range(2)]
    expected = data.x_dict
    for layer_convs in convs:
        outputs = pyg.HeteroConv(layer_convs)(expected, data.edge_index_dict)
        expected = {name: h.tanh() for name, h in outputs.items()}

    graph, seeds = from_pyg(data, torch.float32), torch.tensor([5, 2, 7])
    config = SamplingConfig({edge_type: [-1, -1] for edge_type in EDGE_TYPES})
    batch = MiniBatch.from_subgraph(graph, sample_subgraph(graph, config, {seed_type: seeds}, 0))
    stack = LayerStack(
        lambda key, x, _: {key: x},
        [EncoderLayer(layer_convs, lambda h, _: h.tanh()) for layer_convs in convs],
    )
    torch.testing.assert_close(stack.run_batch(batch)[seed_type], expected[seed_type][seeds])
