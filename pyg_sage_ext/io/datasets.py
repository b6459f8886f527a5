"""The public data sets, through PyG's own readers."""

import shutil
from pathlib import Path

import torch
from torch_geometric import datasets
from torch_geometric.data import Batch, Data

from pyg_sage_ext.graph.splits import SPLITS, build_split_masks
from pyg_sage_ext.io.atomic import create_temporary_directory

_PLANETOID = {"cora": "Cora", "citeseer": "CiteSeer", "pubmed": "PubMed"}
_PPI_FILES = ("graph.json", "feats.npy", "labels.npy", "graph_id.npy")
_PLANETOID_FILES = ("x", "tx", "allx", "y", "ty", "ally", "graph", "test.index")

RAW_FILES = {
    **{name: [f"ind.{name}.{part}" for part in _PLANETOID_FILES] for name in _PLANETOID},
    "ppi": [f"{split}_{part}" for split in ("train", "valid", "test") for part in _PPI_FILES],
    "reddit": ["adj_full.npz", "feats.npy", "class_map.json", "role.json"],
}


def load_dataset(name: str, root: Path | None = None) -> Data:
    """Return the data set `name` as one graph, with its public split.

    Raw files anywhere under `root` are used, and `root` is then left untouched, so it
    may be read-only. Otherwise PyG downloads them, to `root` or the user's cache directory.
    """
    root = (root or Path("~/.cache/pyg_sage_ext")).expanduser()
    required_files = RAW_FILES[name]
    directories = [path.parent for path in sorted(root.rglob(required_files[0]))]
    complete = [d for d in directories if all((d / file).is_file() for file in required_files)]
    if not complete:
        try:
            return _read_dataset(name, root / name)
        except (OSError, RuntimeError) as error:
            raise OSError(
                f"{root} lacks the raw files of {name} ({', '.join(required_files[:3])}, ...), and "
                f"downloading them failed: {error}. Pass `root` with a directory that holds them."
            ) from error
    with create_temporary_directory() as temporary_root:
        raw = Path(temporary_root, _PLANETOID.get(name, ""), "raw")
        raw.mkdir(parents=True)
        for file in required_files:
            shutil.copyfile(complete[0] / file, raw / file)
        return _read_dataset(name, Path(temporary_root))


def _read_dataset(name: str, root: Path) -> Data:
    if name in _PLANETOID:
        return datasets.Planetoid(str(root), _PLANETOID[name])[0]
    if name == "reddit":
        return datasets.Reddit2(str(root))[0]
    # PPI's 24 graphs as one disjoint union: no edge joins a training graph to the others.
    splits = [datasets.PPI(str(root), split) for split in SPLITS]
    graphs = [(code, graph) for code, split in enumerate(splits) for graph in split]
    union = Batch.from_data_list([graph for _, graph in graphs])
    split = torch.tensor([code for code, _ in graphs])[union.batch]
    return Data(union.x, union.edge_index, y=union.y, **build_split_masks(split))
