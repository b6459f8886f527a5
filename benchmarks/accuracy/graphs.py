"""The real graphs, each with its split. docs/accuracy.md says where they come from."""

import functools
import json
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.utils import remove_self_loops, to_undirected

from pyg_sage_ext import read_tables
from pyg_sage_ext.graph.splits import build_split_masks
from pyg_sage_ext.io.datasets import load_dataset

LOCAL = ("cora", "citeseer", "photo", "vispub", "twitch", "pcg", "mines")
DOWNLOADED = ("ppi", "reddit")

# Whole graphs train, validate and test, as in PPI.
TWITCH_SPLIT = {"ENGB": 0, "FR": 0, "ES": 0, "RU": 1, "DE": 2}
TWITCH_FEATURES = 3170


def load_graph(name: str, root: Path, split: int) -> Data:
    """The graph. One that has no split of its own gets the random 60/20/20 one numbered `split`."""
    data = (_read_graph(name, root)).clone()
    if name in ("cora", "citeseer", "photo", "pcg", "mines"):
        count = data.num_nodes
        rank = np.random.default_rng(split).permutation(count).argsort()
        codes = np.digitize(rank, [int(0.6 * count), int(0.8 * count)])
        data.update(build_split_masks(torch.from_numpy(codes)))
    return data


@functools.cache
def _read_graph(name: str, root: Path) -> Data:
    readers = {
        "photo": _read_photo,
        "twitch": _read_twitch,
        "pcg": _read_pcg,
        "vispub": _read_vispub,
    }
    readers["mines"] = _generate_mines
    return readers[name](root) if name in readers else load_dataset(name, root)


def _build_data(x: np.ndarray, edges: np.ndarray, y: np.ndarray) -> Data:
    edge_index = remove_self_loops(torch.tensor(edges).long())[0]
    edge_index = to_undirected(edge_index, num_nodes=len(x))
    return Data(torch.tensor(x).float(), edge_index, y=torch.tensor(y).long())


def _read_photo(root: Path) -> Data:
    with np.load(root / "amazon_photo" / "amazon_photo.npz") as arrays:
        adjacency, features = (
            scipy.sparse.csr_matrix(
                tuple(arrays[f"{name}_{part}"] for part in ("data", "indices", "indptr")),
                arrays[f"{name}_shape"],
            )
            for name in ("adj", "attr")
        )
        return _build_data(features.toarray() > 0, np.stack(adjacency.nonzero()), arrays["labels"])


def _read_pcg(root: Path) -> Data:
    x, edges, y = (
        np.loadtxt(root / "pcg" / f"{name}.csv", delimiter=",")
        for name in ("features", "edges_undir", "labels")
    )
    return _build_data(x, edges.T, y)


def _read_twitch(root: Path) -> Data:
    graphs = []
    for language in TWITCH_SPLIT:
        prefix = root / "twitch" / language
        target = pd.read_csv(f"{prefix}_target.csv").drop_duplicates("new_id").sort_values("new_id")
        x = np.zeros((len(target), TWITCH_FEATURES), bool)
        for node, features in json.loads(prefix.with_suffix(".json").read_text()).items():
            x[int(node), features] = True
        edges = pd.read_csv(f"{prefix}_edges.csv").to_numpy().T
        graphs.append(_build_data(x, edges, target["mature"].to_numpy()))
    joined = Batch.from_data_list(graphs)
    codes = torch.tensor(list(TWITCH_SPLIT.values()))[joined.batch]
    return Data(joined.x, joined.edge_index, y=joined.y, **build_split_masks(codes))


def _read_vispub(root: Path) -> Data:
    """Papers up to 2011 train, those of 2012 and 2013 validate, and later ones test."""
    papers = pd.read_csv(root / "vispub" / "papers.csv").replace({"Conference": {"SciVis": "Vis"}})
    papers = papers.dropna(subset="Paper DOI").drop_duplicates("Paper DOI")
    data = read_tables(
        papers,
        papers,
        "Conference",
        id="Paper DOI",
        source="Paper DOI",
        target="References",
        target_separator=";",
        unknown="drop",
        columns=["Abstract", "Paper Title"],
        time="Year",
        val_from="2012",
        test_from="2014",
    ).data
    return data


def read_imdb(root: Path, split: int) -> HeteroData:
    """Films with TF-IDF of their plot keywords, and directors and actors without features."""
    films = pd.read_csv(root / "imdb" / "movie_metadata.csv").drop_duplicates("movie_imdb_link")
    has_genre = np.stack(
        [films["genres"].str.contains(g) for g in ("Action", "Comedy", "Drama")], 1
    )
    films, y = films[has_genre.any(1)].reset_index(), has_genre[has_genre.any(1)].argmax(1)
    codes = np.digitize(
        np.random.default_rng(split).permutation(len(y)).argsort(),
        [int(0.6 * len(y)), int(0.8 * len(y))],
    )
    keywords = films["plot_keywords"].fillna("")
    x = TfidfVectorizer(min_df=2).fit(keywords[codes == 0]).transform(keywords).toarray()
    data = HeteroData()
    data["film"].update(
        {"x": torch.tensor(x).float(), "y": torch.tensor(y)}
        | build_split_masks(torch.tensor(codes))
    )
    for role, columns in (
        ("director", ["director_name"]),
        ("actor", [f"actor_{i}_name" for i in (1, 2, 3)]),
    ):
        names = pd.concat([films[column] for column in columns]).dropna()
        people, distinct = pd.factorize(names)
        data[role].num_nodes = len(distinct)
        data["film", "has", role].edge_index = torch.tensor(np.stack([names.index, people]))
    return data


def _generate_mines(root: Path) -> Data:
    """A grid in which a fifth of the cells are mines, and half show how many adjoin them."""
    rng, cells = np.random.default_rng(0), np.arange(10_000).reshape(100, 100)
    shifts = [(cells[1:], cells[:-1]), (cells[:, 1:], cells[:, :-1])]
    shifts += [(cells[1:, 1:], cells[:-1, :-1]), (cells[1:, :-1], cells[:-1, 1:])]
    edges = np.concatenate([np.stack(pair).reshape(2, -1) for pair in shifts], 1)
    is_mine = rng.random(cells.size) < 0.2
    counts = np.bincount(edges.ravel(), is_mine[edges[::-1]].ravel()).astype(int)
    shown = np.where(rng.random(cells.size) < 0.5, 0, counts.clip(max=5) + 1)
    return _build_data(np.eye(7)[shown], edges, is_mine)
