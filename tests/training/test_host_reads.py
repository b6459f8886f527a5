"""How often a training step reads a tensor's value on the host, which would wait for a GPU."""

import lightning
import pytest
from torch.utils._python_dispatch import TorchDispatchMode

from pyg_sage_ext import fit, fit_links
from pyg_sage_ext.backends import use_backend
from pyg_sage_ext.nn.encoder import AGGREGATORS
from tests.capture import emulate_capture, find_package_caller, is_host_read
from tests.helpers import make_community_graph, make_ratings


class ReadCounter(TorchDispatchMode, lightning.Callback):
    """Records the package's functions that read, in the second step and in its sampling."""

    def __init__(self):
        super().__init__()
        self.reads, self.phase = {"sampling": [], "step": []}, None

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if self.phase and is_host_read(op, args, kwargs) and (name := find_package_caller()):
            self.reads[self.phase].append(name)
        return op(*args, **kwargs)

    def on_train_batch_start(self, trainer, module, batch, index):
        self.phase = "step" if index == 1 else None

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.phase = "sampling" if index == 0 else None


def count_reads(train, data, aggregator, replays_steps=False, **options):
    counter = ReadCounter()
    options |= {"hidden_channels": 16, "batch_size": 32, "max_epochs": 1, "steps_per_epoch": 3}
    with use_backend("reference", replays_steps=replays_steps), counter:
        train(data, aggregator=aggregator, callbacks=[counter], accelerator="cpu", **options)
    # These read tensors that stay on the host.
    host_functions = {"_update_average", "pack_sequences"}
    return {
        phase: [name for name in names if name not in host_functions]
        for phase, names in counter.reads.items()
    }


@pytest.mark.parametrize("aggregator", AGGREGATORS)
@pytest.mark.parametrize("task", ["supervised", "unsupervised", "link"])
def test_forward_backward_and_update_read_nothing(task, aggregator):
    """`pack_sequences` is the exception: it copies each LSTM layer's degrees to the host."""
    if task == "link":
        reads = count_reads(fit_links, make_ratings(), aggregator)
    else:
        reads = count_reads(
            fit, make_community_graph(), aggregator, supervised=task == "supervised"
        )
    assert reads["step"] == []
    assert reads["sampling"]


@pytest.mark.parametrize("supervised", [True, False])
def test_a_replayed_step_reads_nothing_in_sampling_either(supervised, monkeypatch):
    """Its one read is the list of the next batch's sizes, which waits for no step."""
    emulate_capture(monkeypatch)
    monkeypatch.setattr("pyg_sage_ext.sampling.sizes._MARGIN", 3.0)
    reads = count_reads(fit, make_community_graph(), "mean", True, supervised=supervised)
    assert reads == {"sampling": [], "step": []}


def test_plain_sampling_reads_three_sizes_in_each_hop():
    reads = count_reads(fit, make_community_graph(), "mean")["sampling"]
    assert reads == ["build_ptr", "sample_uniform", "relabel_nodes"] * 2
