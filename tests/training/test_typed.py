"""Node classification on graphs with several node and edge types."""

import pytest
import torch
import torch.nn.functional as F
from torch_geometric.transforms import ToUndirected

from pyg_sage_ext import LinkNeighborLoader, NodeDataModule, fit, load
from tests.helpers import (
    AGGREGATORS,
    CAST,
    MADE,
    QUICK,
    assert_same_weights,
    compute_reference,
    make_community_graph,
    make_typed_graph,
)
from tests.processes import run_forked_python


def test_actors_without_features_classify_new_movies(tmp_path):
    data = make_typed_graph()
    fit(data).save(tmp_path)
    model, is_test = load(tmp_path), data["movie"].test_mask
    assert (model.predict_labels(data, is_test) == data["movie"].y[is_test]).float().mean() > 0.9
    assert data.edge_types == [CAST, MADE]


@pytest.mark.parametrize("aggregator", ["mean", "pool", "gcn"])
def test_the_encoder_equals_a_per_node_loop(aggregator, monkeypatch):
    monkeypatch.setattr("pyg_sage_ext.inference.layerwise.CHUNK_TARGETS", 7)
    data = make_typed_graph()
    model = fit(data, aggregator=aggregator, **QUICK)
    encoder, edges, h = model.encoder, ToUndirected()(data.clone()).edge_index_dict, {}
    for name, layer in encoder.input_layers.items():
        count = data[name].num_nodes
        h[name] = layer.norm(
            layer(data[name].get("x", torch.zeros(count, 1)), torch.arange(count)).relu()
        )
    for convs, norm, is_last in zip(encoder.convs, encoder.layer_norms, (False, True), strict=True):
        sums, edge_types = {}, [t for t in encoder.edge_types if t[2] == "movie" or not is_last]
        for conv, (src, name, dst) in zip(convs, edge_types, strict=True):
            out = compute_reference(conv, h[src], h[dst], edges[src, name, dst])
            sums[dst] = sums.get(dst, 0) + out
        h |= {name: norm(h[name] + out.relu()) for name, out in sums.items()}
    for name, z in h.items():
        z = z / z.norm(dim=1, keepdim=True)
        torch.testing.assert_close(model.embed(data, node_type=name), z)
        torch.testing.assert_close(model.embed(data, [4, 1], name), z[[4, 1]])
    assert model.find_similar(data, [0], 99, "actor")[1].shape == (1, 29)


@pytest.mark.parametrize("aggregator", AGGREGATORS)
@pytest.mark.parametrize("options", [{}, {"batch_size": 32}])
def test_weights_are_independent_of_test_nodes(aggregator, options):
    data, other = make_typed_graph(), make_typed_graph()
    is_test = data["movie"].test_mask
    other["movie"].x[is_test], other["movie"].y[is_test] = 1000, 7
    other[CAST].edge_index = other[CAST].edge_index[:, ~is_test[other[CAST].edge_index[0]]]
    assert_same_weights(
        *(fit(graph, True, aggregator, **options, **QUICK) for graph in (data, other))
    )


def test_sampled_blocks_equal_exact_inference():
    data = make_typed_graph()
    model, datamodule = fit(data, **QUICK), NodeDataModule(data, [-1, -1], 20, inductive=False)
    batch = next(iter(datamodule.train_dataloader()))
    torch.testing.assert_close(model(batch), model.embed(data, batch.n_id[:20]))


def test_resuming(tmp_path):
    data, options = make_typed_graph(), {"hidden_channels": 8, "checkpoints": tmp_path}
    fit(data, max_epochs=2, **options)
    assert_same_weights(
        fit(data, max_epochs=4, resume=True, **options), fit(data, max_epochs=4, hidden_channels=8)
    )


def test_two_ranks_train_a_typed_graph():
    script = """
from pyg_sage_ext import fit
from tests.training.test_typed import make_typed_graph
data = make_typed_graph()
model = fit(data, devices=2, strategy="ddp_fork", accelerator="cpu", max_epochs=10)
assert (model.predict_labels(data) == data["movie"].y).float().mean() > 0.9
"""
    process = run_forked_python("-c", script)
    assert process.returncode == 0, process.stdout


def test_other_graphs_are_refused():
    data = make_typed_graph()
    model = fit(data, **QUICK)
    with pytest.raises(ValueError, match="got 'director'"):
        model.embed(data, node_type="director")
    with pytest.raises(TypeError, match="HeteroData"):
        model.embed(make_community_graph())
    del data[MADE]
    with pytest.raises(ValueError, match=r"needs the edge type.*made"):
        model.embed(data)
    data["actor"].y = torch.zeros(30)
    with pytest.raises(ValueError, match="Exactly one node type"):
        fit(data)


@pytest.mark.parametrize("subgraph_type", ["directional", "induced", "bidirectional"])
@pytest.mark.parametrize("is_typed", [False, True])
def test_a_link_loader_excludes_its_seed_edges(is_typed, subgraph_type):
    data = ToUndirected()(make_typed_graph()) if is_typed else make_community_graph()
    pairs = (data[CAST] if is_typed else data).edge_index[:, :20]
    edge_sets = []
    for exclude in False, True:
        options = {"batch_size": 20, "subgraph_type": subgraph_type, "exclude_seed_edges": exclude}
        batch = next(
            iter(
                LinkNeighborLoader(data, [-1, -1], (CAST, pairs) if is_typed else pairs, **options)
            )
        )
        if is_typed:
            both = torch.cat(
                [batch[CAST].edge_index, batch["actor", "rev_has", "movie"].edge_index.flip(0)], 1
            )
            edges = torch.stack([batch["movie"].n_id[both[0]], batch["actor"].n_id[both[1]]])
        else:
            edges = batch.n_id[torch.cat([batch.edge_index, batch.edge_index.flip(0)], 1)]
        edge_sets.append(set(map(tuple, edges.t().tolist())))
    seeds = set(map(tuple, pairs.t().tolist()))
    seeds |= set() if is_typed else {pair[::-1] for pair in seeds}
    assert seeds <= edge_sets[0]
    assert edge_sets[1] == edge_sets[0] - seeds


def test_an_unrelated_edge_type_does_not_stand_for_the_reverse():
    data = make_typed_graph()
    data["actor", "directs", "movie"].edge_index = torch.tensor([[0, 1], [1, 2]])
    data["movie", "by", "studio"].edge_index = data[MADE].edge_index.flip(0)
    names = {name for _, name, _ in fit(data, **QUICK).encoder.edge_types}
    assert names == {"has", "rev_has", "directs", "rev_directs", "made", "by"}


def test_unsupervised_embeddings_of_every_type(tmp_path):
    data = make_typed_graph()
    del data[MADE]
    fit(data, False).save(tmp_path)
    # The trained channels, as the shortcut has only the movies' noisy features. Chance is a third.
    movies, actors = (
        load(tmp_path).embed(data, None, name)[:, :128] for name in ("movie", "actor")
    )
    is_right = (movies @ actors.t()).argmax(1) % 3 == data["movie"].y
    assert is_right[data["movie"].test_mask].float().mean() > 0.75


@pytest.mark.parametrize("aggregator", ["mean", "lstm"])
def test_unsupervised_weights_are_independent_of_labels_and_test_nodes(aggregator):
    data, other = make_typed_graph(), make_typed_graph()
    is_test, options = data["movie"].test_mask, QUICK | {"steps_per_epoch": 3, "hide_pairs": True}
    other["movie"].x[is_test], other["movie"].y = 1000, None
    other[CAST].edge_index = other[CAST].edge_index[:, ~is_test[other[CAST].edge_index[0]]]
    assert_same_weights(
        fit(data, False, aggregator, **options), fit(other, None, aggregator, **options)
    )


def test_the_shortcut_equals_dense_metapath_means():
    data = make_typed_graph()
    model = fit(data, shortcut_share=1.0, **QUICK)
    edges, shortcut = ToUndirected()(data.clone()).edge_index_dict, model.shortcut
    logits = shortcut.linear.bias
    for path, (columns, id_columns) in shortcut.columns.items():
        start = path[-1][0] if path else "movie"
        layer, count = model.encoder.input_layers[start], data[start].num_nodes
        h = (
            layer.scale_features(data[start].get("x", torch.zeros(count, 1)))
            @ shortcut.linear.weight[:, columns].t()
        )
        if start == "actor":
            h = h + shortcut.linear.weight[:, id_columns].t()
        for edge_type in reversed(path):
            adjacency = torch.zeros(data[edge_type[2]].num_nodes, len(h))
            adjacency.index_put_(tuple(edges[edge_type].flip(0)), torch.tensor(1.0), True)
            h = F.normalize(adjacency, 1) @ h
        logits = logits + h
    assert len(shortcut.columns) == 5
    torch.testing.assert_close(model.predict(data), logits.softmax(1))
    assert (logits.argmax(1) == data["movie"].y).float().mean() > 0.9
