"""The command line's arguments. Table and training options come from their classes' signatures."""

from argparse import SUPPRESS
from collections.abc import Sequence
from typing import Any

from jsonargparse import ArgumentParser

from pyg_sage_ext import __version__
from pyg_sage_ext.io.tables.options import TableOptions

_TIMEOUT_HELP = "The seconds after which a rank that waits for another fails (default: 1800)."
_TYPE_HELP = "The node type: by default the items, or the nodes that have labels."
# The table options that apply to a saved model. Its schema fixes the others.
_INFERENCE_OPTIONS = {
    "id", "source", "target", "weight", "reverse_weights", "directed", "target_separator",
    "features", "unknown", "duplicates", "header", "edge_header", "encoding", "edge_encoding",
    "delimiter", "decimal", "thousands", "day_first", "text_encoder",
}  # fmt: skip

_TRAINING_GROUPS = (
    "The arguments of the module and encoder, of the data module, and of Lightning's Trainer are "
    "--model.NAME, --data.NAME and --trainer.NAME, e.g. --model.hidden_channels 128."
)


class _Parser(ArgumentParser):
    """Spells the options of a signature as flags, and parses only those that are given."""

    def __init__(self, description: str | None = None, **kwargs: Any) -> None:
        kwargs.setdefault("exit_on_error", False)
        super().__init__(description=description, **kwargs)

    def add_argument(self, *args: Any, **kwargs: Any) -> Any:
        name = args[0].removeprefix("--")
        if "." in name:
            kwargs = kwargs | {"default": SUPPRESS, "required": False}
        elif name in TableOptions.__annotations__:
            args, hint = ("--" + name.replace("_", "-"),), TableOptions.__annotations__[name]
            kwargs = {"dest": name, "help": kwargs.get("help")} | _choose_syntax(name, hint)
        return super().add_argument(*args, **kwargs)


def _choose_syntax(name: str, hint: Any) -> dict[str, Any]:
    """Return how a table option is parsed. Text is never read as YAML, so `007` stays `007`."""
    if name == "directed":
        return {"action": "store_true"}
    if hint == list[str] | None:
        return {"nargs": "*" if name == "missing_labels" else "+"}
    return {} if hint in (str | None, str, Any) else {"type": hint}


def parse_arguments(argv: Sequence[str]) -> tuple[str, Any]:
    """Return the subcommand's name, and its arguments with their classes instantiated."""
    description = "GraphSAGE: train on the graph you have, then embed or classify new nodes."
    parser = _Parser(description, prog="pyg-sage", version=__version__)
    train = _build_train_parser("Train a model, and save it with its scores and a report.")
    embed = _build_inference_parser("Write embeddings from a saved model.")
    embed.add_argument("--type", help=_TYPE_HELP)
    subparsers = {
        "demo": _Parser("Train both ways on a generated citation graph. Needs no network."),
        "train": train,
        "embed": embed,
        "predict": _build_inference_parser("Write predicted labels from a saved model."),
        "similar": _build_ranking_parser("List the nodes nearest to some, by cosine."),
        "recommend": _build_ranking_parser(
            "List the best items for users, or for a history.", True
        ),
        "prepare": _build_prepare_parser("Turn tables into a memory-mapped graph directory."),
    }
    if "train" in argv[:1] and not {"-h", "--help"} & set(argv):  # These import torch.
        _add_training_groups(train)
    commands = parser.add_subcommands()
    for name, subparser in subparsers.items():
        commands.add_subcommand(name, subparser, help=subparser.description)
    parsed = parser.instantiate(parser.parse_args(argv))
    return parsed.subcommand, parsed.get(parsed.subcommand)


def _build_output_parser(description: str, out_help: str, is_required: bool = True) -> _Parser:
    parser = _Parser(description)
    parser.add_argument("--config", action="config", help="A YAML file of these options.")
    parser.add_argument("--out", required=is_required, help=out_help)
    parser.add_argument("--overwrite", action="store_true", help="Replace earlier output.")
    return parser


def _build_train_parser(description: str) -> _Parser:
    parser = _build_output_parser(description, "The run's directory.")
    parser.epilog, add = _TRAINING_GROUPS, parser.add_argument
    add("--unsupervised", action="store_true", help="Use labels only to score the embeddings.")
    add("--aggregator", default="mean", help="mean, pool, lstm or gcn.")
    add(
        "--preset",
        choices=["default", "paper", "pinsage"],
        default="default",
        help="The settings to use.",
    )
    add("--seed", type=int, default=0, help="On a CPU, a seed fixes the model.")
    add("--timeout", type=float, help=_TIMEOUT_HELP)
    add("--resume", action="store_true", help="Continue from the last checkpoint in --out.")
    _add_graph_options(parser, set())
    return parser


def _add_training_groups(parser: _Parser) -> None:
    import lightning

    from pyg_sage_ext import (
        LinkDataModule,
        LinkSAGE,
        NodeDataModule,
        SupervisedSAGE,
        UnsupervisedSAGE,
        WalkDataModule,
    )
    from pyg_sage_ext.training.tasks.pinsage_data import PinSAGEDataModule

    groups: dict[str, list[type]] = {
        "model": [SupervisedSAGE, UnsupervisedSAGE, LinkSAGE],
        "data": [NodeDataModule, WalkDataModule, LinkDataModule, PinSAGEDataModule],
        "trainer": [lightning.Trainer],
    }
    for group, classes in groups.items():
        skip: set[Any] = {"encoder", "data", "aggregator", "edge_type"}
        for cls in classes:
            added = parser.add_class_arguments(
                cls, group, as_group=False, skip=skip, instantiate=False
            )
            skip |= {name.removeprefix(f"{group}.") for name in added}


def _build_inference_parser(description: str) -> _Parser:
    parser = _build_output_parser(description, "A .csv, .parquet or .npy (with a .txt of ids).")
    parser.add_argument("--only", help="Only these nodes: a file of ids, or comma-separated ids.")
    parser.add_argument("--timeout", type=float, help=_TIMEOUT_HELP)
    trainer_help = "Lightning's accelerator, devices and num_nodes: --trainer.devices 2."
    parser.add_argument("--trainer", type=dict[str, Any], default={}, help=trainer_help)
    _add_model_options(parser)
    return parser


def _build_ranking_parser(description: str, has_history: bool = False) -> _Parser:
    parser = _build_output_parser(description, "A .csv or .parquet; by default it prints.", False)
    ids_help = "a file of ids, or comma-separated ids."
    parser.add_argument("--only", required=not has_history, help=f"For these nodes: {ids_help}")
    if has_history:
        parser.add_argument("--history", help=f"For one new user's items, oldest first: {ids_help}")
    else:
        parser.add_argument("--type", help=_TYPE_HELP)
    parser.add_argument("--k", type=int, default=10, help="The number of results for each.")
    _add_model_options(parser)
    return parser


def _add_model_options(parser: _Parser) -> None:
    add = parser.add_argument
    add("run", help="The directory of a saved model.")
    escape_help = "In CSV, put ' before text that a spreadsheet would run. Pass false for programs."
    add("--escape-formulas", dest="escape_formulas", type=bool, default=True, help=escape_help)
    _add_graph_options(parser, set(TableOptions.__annotations__) - _INFERENCE_OPTIONS)


def _build_prepare_parser(description: str) -> _Parser:
    parser = _build_output_parser(description, "The graph's directory.")
    dtypes = ["float32", "float16", "bfloat16"]
    parser.add_argument("--dtype", choices=dtypes, default="float32", help="The features' dtype.")
    parser.add_argument("--like", help="Read the tables with this run's schema, to embed them.")
    _add_table_options(parser, set())
    return parser


def _add_graph_options(parser: _Parser, skip: set[Any]) -> None:
    add = parser.add_argument
    datasets = ["cora", "citeseer", "pubmed", "ppi", "reddit"]
    add("--dataset", choices=datasets, help="A public data set.")
    add("--root", help="A directory with its raw files; PyG downloads them otherwise.")
    add("--interactions", help="A table of users and items, to recommend from.")
    for name in "user", "item":
        add(f"--{name}s", help=f"A table of the {name}s, with their features.")
        add(f"--{name}", help=f"The {name} column of --interactions (default: {name}).")
    add("--graph", help="A directory from `prepare`.")
    add("--graphsage", help="The prefix of files in the authors' format.")
    add("--links", choices=["ids", "positions"], help="What their links name, if ambiguous.")
    _add_table_options(parser, skip)


def _add_table_options(parser: _Parser, skip: set[Any]) -> None:
    parser.add_argument("--edges", help="The edge table, or a graph file such as GraphML.")
    parser.add_argument("--undirected", action="store_true", help="Ignore a file's direction.")
    parser.add_argument("--nodes", help="The node table.")
    parser.add_class_arguments(TableOptions, as_group=False, skip=skip, instantiate=False)
