"""What each subcommand does and prints."""

import json
import logging
from collections import deque
from contextlib import nullcontext
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import lightning
from torch import Tensor

from pyg_sage_ext.arguments import check_choice, check_positive
from pyg_sage_ext.cli.inputs import (
    get_table_options,
    list_nodes,
    read_graph,
    read_graph_for_model,
    read_node_selection,
    select_node_type,
)
from pyg_sage_ext.evaluation.demo import growing_citations
from pyg_sage_ext.graph.graph import TypedGraph
from pyg_sage_ext.graph.summary import summarize_graph
from pyg_sage_ext.graph.typed import get_label_store
from pyg_sage_ext.io.atomic import open_atomic_file, reject_overwrite, to_path
from pyg_sage_ext.io.storage.model import MODEL_FORMAT, write_model
from pyg_sage_ext.sampling.loaders import get_current_rank
from pyg_sage_ext.signals import SigtermInterrupt
from pyg_sage_ext.training.accelerator import choose_accelerator, is_first_process
from pyg_sage_ext.training.checkpoints import find_checkpoints
from pyg_sage_ext.training.fit import Interrupted, Terminated, fit, fit_links
from pyg_sage_ext.training.load import load
from pyg_sage_ext.training.module import SAGEModule
from pyg_sage_ext.training.tasks.link import LinkSAGE
from pyg_sage_ext.training.tasks.node import SupervisedSAGE

_RESULT_FILES = "metrics.json", "report.png"


def run_demo(args: Any) -> None:
    from pyg_sage_ext.evaluation.baselines import get_raw_features
    from pyg_sage_ext.evaluation.probe import Splits, run_probe

    data = growing_citations()
    splits = Splits.from_data(data)
    test_nodes = splits.nodes["test"]
    print(
        f"A generated citation graph, not real data: {data.num_nodes:,} papers in 6 fields.\n"
        "Of its 8 years, training sees the first 6, and validation the 7th.\n"
    )
    options: dict[str, Any] = {"max_epochs": 15, "progress": True}
    embed = fit(data, False, **options).embed
    probabilities = fit(data, True, **options).predict(data, test_nodes)
    scores = {
        "features only": run_probe(splits, get_raw_features, standardize=False),
        "GraphSAGE, unsupervised + linear probe": run_probe(splits, embed),
        "GraphSAGE, supervised": splits.score_predictions(probabilities),
    }
    print(f"\nMicro-F1 on the last year's {len(test_nodes)} unseen papers:")
    for name, score in scores.items():
        print(f"  {name:40} {score['micro_f1']:.3f}")


def run_train(args: Any) -> None:
    out, is_rank_zero = to_path(args.out), is_first_process()
    with MODEL_FORMAT.lock_directory(out) if is_rank_zero else nullcontext():
        _train_locked(args, out, is_rank_zero)


def _train_locked(args: Any, out: Path, is_rank_zero: bool) -> None:
    from pyg_sage_ext.evaluation.metrics import evaluate_model, list_comparisons
    from pyg_sage_ext.evaluation.recommendation import evaluate_recommender
    from pyg_sage_ext.evaluation.report import draw_report

    checkpoints = out / "checkpoints"
    if not is_rank_zero:
        logging.getLogger("pyg_sage_ext").setLevel(logging.ERROR)
    if is_rank_zero and not (args.resume and find_checkpoints(checkpoints)):
        for name in (MODEL_FORMAT.manifest_name, *_RESULT_FILES):
            reject_overwrite(out / name, args.overwrite)
    groups = (vars(args[group]) for group in ("model", "data", "trainer") if group in args)
    options = {name: value for group in groups for name, value in group.items()}
    graph = read_graph(args)
    if is_rank_zero and (args.graph or args.dataset):  # The other readers have logged theirs.
        print(summarize_graph(graph))

    def save_model(model: SAGEModule) -> None:
        with MODEL_FORMAT.open_writer(out, overwrite=True, is_locked=True) as manifest:
            write_model(manifest, model)
        for name in _RESULT_FILES:  # They describe an earlier model.
            (out / name).unlink(missing_ok=True)

    supervised = False if args.unsupervised else None
    is_link_task = (
        isinstance(graph, TypedGraph)
        and supervised is None
        and "y" not in get_label_store(graph)[1]
    )
    options |= {k: args[k] for k in ("aggregator", "seed", "preset", "resume", "overwrite")}
    options |= {"checkpoints": checkpoints, "progress": True}
    options = _add_timeout(options, args.timeout, lightning.pytorch.strategies)
    try:
        model = fit_links(graph, **options) if is_link_task else fit(graph, supervised, **options)
    except (Interrupted, Terminated) as stop:
        if stop.model is not None and is_rank_zero:
            save_model(stop.model)
            print(f"The best model so far is in {out}. Continue with --resume.")
        raise (SigtermInterrupt if isinstance(stop, Terminated) else KeyboardInterrupt) from None
    if not is_rank_zero or get_current_rank() > 0:
        return
    save_model(model)
    if isinstance(model, LinkSAGE):
        count = {name: options[name] for name in ("num_val_nodes",) if name in options}
        metrics = evaluate_recommender(model, graph, **count)
    else:
        metrics = evaluate_model(model, graph, options.get("inductive", True))
    draw_report(out / "report.png", model, graph, metrics)
    with open_atomic_file(out / "metrics.json") as temporary_path:
        temporary_path.write_text(json.dumps(metrics, indent=1), encoding="utf-8")
    for name, value in metrics.items():
        if isinstance(value, float):
            print(f"{name:22} {value:.4f}")
    for name, values in list_comparisons(metrics).items():
        scores = [f"{method} {value:.4f}" for method, value in values.items()][:-1]
        if scores:
            print(f"{name} of baselines: {', '.join(scores)}")
    for name, methods in metrics["behind"].items():
        print(f"Warning: on {name}, the model is behind these baselines: {', '.join(methods)}")
    print(f"The model, metrics.json and report.png are in {out}")


def _add_timeout(options: dict[str, Any], seconds: float | None, strategies: Any) -> dict[str, Any]:
    """Return `options` with a DDP strategy from `strategies` that waits `seconds` for a rank."""
    if seconds is None:
        return options
    check_positive(timeout=seconds)
    check_choice("--trainer.strategy", options.get("strategy", "ddp"), ("ddp", "auto"))
    return options | {"strategy": strategies.DDPStrategy(timeout=timedelta(seconds=seconds))}


def run_embed(args: Any) -> None:
    _write_outputs(args, return_probabilities=False)


def run_predict(args: Any) -> None:
    _write_outputs(args, return_probabilities=True)


def run_similar(args: Any) -> None:
    model = _load_for_ranking(args)
    graph = read_graph_for_model(args, model)
    nodes, node_type = select_node_type(graph, args.type, model)
    titles = graph.titles.get(node_type) if node_type else None
    ids, rows = read_node_selection(args, nodes)
    ranking = model.find_similar(graph, rows, args.k, node_type)
    _write_ranking(args, {"id": ids}, {"similar": nodes.node_ids, "title": titles}, *ranking)


def run_recommend(args: Any) -> None:
    if args.only is not None and args.history is not None:
        raise ValueError("Pass --only or --history, not both")
    model = _load_for_ranking(args)
    if not isinstance(model, LinkSAGE):
        raise ValueError(f"The model in {args.run} scores no links: train with --interactions")
    graph = read_graph_for_model(args, model)
    users, items = (
        select_node_type(graph, key, model)[0] for key in (model.src_type, model.dst_type)
    )
    titles = graph.titles.get(model.dst_type) if model.is_typed else None
    if args.history is not None:
        _, history = read_node_selection(
            args, items, "history", _list_id_names(model, "item", "target")
        )
        queries, ranking = {}, model.recommend(graph, k=args.k, history=history)
    else:
        ids, rows = (
            list_nodes(users)
            if args.only is None
            else read_node_selection(args, users, "only", _list_id_names(model, "user", "source"))
        )
        queries, ranking = {"user": ids}, model.recommend(graph, rows, args.k)
    _write_ranking(args, queries, {"item": items.node_ids, "title": titles}, *ranking)


def _list_id_names(model: LinkSAGE, name: str, role: str) -> list[str]:
    """Return the headers of a column of users or items, in our output and in training."""
    stored = model.schema.options.get("edges", []) if model.schema else []
    return [name, *(options[role] for _, options in stored if options[role])]


def _load_for_ranking(args: Any) -> Any:
    from pyg_sage_ext.io.writers import check_output

    if args.out:
        check_output(to_path(args.out), args.overwrite, (".csv", ".parquet"))
    return load(args.run).to(choose_accelerator())


def _write_ranking(
    args: Any, queries: dict[str, Any], results: dict[str, Any], scores: Tensor, indices: Tensor
) -> None:
    """Write a row for each result. `queries` are indexed by query, and `results` by `indices`."""
    from pyg_sage_ext.io.writers import write_ranking

    columns = {
        name: [text for text in texts for _ in range(indices.size(1))]
        for name, texts in queries.items()
    }
    rows, out = indices.flatten().tolist(), to_path(args.out) if args.out else None
    columns |= {name: [texts[row] for row in rows] for name, texts in results.items() if texts}
    write_ranking(out, columns, scores.numpy(), args.overwrite, args.escape_formulas)
    if out:
        print(f"Wrote {int((indices >= 0).sum()):,} rows to {out}")


def run_prepare(args: Any) -> None:
    from pyg_sage_ext.io.prepare import prepare

    if args.edges is None:
        raise ValueError("--edges is required")
    schema = None if args.like is None else load(args.like).schema
    if args.like is not None and schema is None:
        raise ValueError(f"--like: the model in {args.like} was not trained on tables")
    options = {"dtype": args.dtype, "overwrite": args.overwrite} | get_table_options(args)
    prepare(args.edges, args.nodes, args.out, schema=schema, **options)
    print(f"The graph is in {args.out}")


def _write_outputs(args: Any, return_probabilities: bool) -> None:

    from pyg_sage_ext.io.writers import check_output, write_rows

    out, model = to_path(args.out), load(args.run)
    check_output(out, args.overwrite)

    if return_probabilities and not isinstance(model, SupervisedSAGE):
        raise ValueError(f"The model in {args.run} is unsupervised and has no classes: use `embed`")
    if unknown := set(args.trainer) - {"accelerator", "devices", "num_nodes", "strategy"}:
        raise ValueError(f"--trainer.{min(unknown)} is not an option here")
    accelerator = choose_accelerator(args.trainer.get("devices", 1))
    options = {"accelerator": accelerator, "devices": 1} | args.trainer
    fabric = lightning.Fabric(**_add_timeout(options, args.timeout, lightning.fabric.strategies))
    graph = read_graph_for_model(args, model)
    stored, node_type = select_node_type(graph, args.get("type"), model)
    ids, nodes = list_nodes(stored) if args.only is None else read_node_selection(args, stored)
    fabric.launch()
    graph = replace(model.to(fabric.device).index(graph), seed_type=node_type)
    tensors = model.stream(
        graph, nodes, return_probabilities=return_probabilities, distributed=fabric.world_size > 1
    )
    chunks = (chunk.float().numpy() for chunk in tensors)
    if not fabric.is_global_zero:
        deque(chunks, 0)
        return

    names, labels = [f"z{index}" for index in range(model.out_channels)], None
    if return_probabilities and isinstance(model, SupervisedSAGE):
        names, labels = [f"p_{name}" for name in model.class_names], model.decode_labels
    write_rows(out, ids, chunks, names, labels, args.overwrite, args.escape_formulas)
    print(f"Wrote {len(ids):,} rows to {out}")
