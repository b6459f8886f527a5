"""Top-k search against a full sort."""

import io

import pandas as pd
import pytest
import torch

from pyg_sage_ext import fit, read_tables
from pyg_sage_ext.cli import main
from pyg_sage_ext.inference.top_k import find_top_k
from pyg_sage_ext.ops.csr import CSR
from tests.helpers import QUICK, make_community_graph


def test_top_k_equals_a_full_sort():
    queries, candidates = torch.randn(1500, 4), torch.randn(50, 4)
    is_excluded, is_removed = torch.rand(1500, 50) < 0.8, torch.arange(50) == 7
    excluded = CSR.from_edges(*is_excluded.t().nonzero().t(), (50, 1500))
    scores, indices = find_top_k(queries, candidates.split(9), 12, excluded, is_removed)
    products = (queries @ candidates.t()).masked_fill(is_excluded | is_removed, -torch.inf)
    expected = products.sort(descending=True).values[:, :12]
    torch.testing.assert_close(scores, expected)
    assert torch.equal(indices == -1, expected == -torch.inf)
    torch.testing.assert_close(
        products.gather(1, indices.clamp(min=0))[indices >= 0], scores[indices >= 0]
    )


@pytest.mark.parametrize("supervised", [True, False])
def test_find_similar(supervised):
    data = make_community_graph(40)
    model = fit(data, supervised, normalize=False, **QUICK)
    z = torch.nn.functional.normalize(model.embed(data))
    expected = (z @ z.t()).fill_diagonal_(-2)[[5, 0]].topk(3)
    live = model.attach(data)
    for result in model.find_similar(data, [5, 0], 3), live.find_similar([5, 0], 3):
        torch.testing.assert_close(result, tuple(expected))
    live.remove_nodes([1])
    assert sorted(live.find_similar([0], 99)[1][0].tolist()) == list(range(2, 40))
    with pytest.raises(ValueError, match="`k` must be positive"):
        model.find_similar(data, [0], 0)


def test_the_similar_command(tables, tmp_path, capsys):
    graph = read_tables(*tables)
    (model := fit(graph, **QUICK)).save(tmp_path / "run")
    arguments = ["similar", tmp_path / "run", "--edges", tables[0], "--nodes", tables[1]]
    arguments = [*map(str, arguments), "--only", "n7,n9", "--k", "2"]
    assert main([*arguments, "--out", str(tmp_path / "out.parquet")]) == 0
    capsys.readouterr()
    assert main(arguments) == 0
    scores, indices = model.find_similar(graph, ["n7", "n9"], 2)
    for table in (
        pd.read_parquet(tmp_path / "out.parquet"),
        pd.read_csv(io.StringIO(capsys.readouterr().out)),
    ):
        assert table["id"].tolist() == ["n7", "n7", "n9", "n9"]
        assert table["similar"].tolist() == [f"n{row}" for row in indices.flatten()]
        assert table["rank"].tolist() == [1, 2, 1, 2]
        assert table["score"].tolist() == pytest.approx(scores.flatten().tolist())
