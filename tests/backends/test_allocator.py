from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_model
from torch_geometric.data import Data

from pyg_sage_ext import MeanSAGEConv, UnsupervisedSAGE
from pyg_sage_ext.backends.cpu import allocator
from pyg_sage_ext.ops.memory import allocate_like

LIKE, ROWS = torch.empty(0), 1031


def test_memory_is_reused_only_when_no_view_is_left():
    first = allocate_like(LIKE, ROWS, 512).fill_(1)
    view, address = first[5:6].detach(), first.data_ptr()
    del first
    others = [allocate_like(LIKE, ROWS, 512).fill_(2) for _ in range(3)]
    assert (view == 1).all()
    assert address not in [other.data_ptr() for other in others]
    del view
    reallocated = [allocate_like(LIKE, ROWS, 512) for _ in range(20)]
    assert address in [tensor.data_ptr() for tensor in reallocated]


def test_kept_outputs_neither_grow_the_pool_nor_get_overwritten(monkeypatch):
    monkeypatch.setattr(allocator, "_POOL", allocator._Pool())
    monkeypatch.setattr(allocator.TUNING, "min_pooled_bytes", 1)
    values = range(3 * allocator._MAX_POOL_BLOCKS)
    outputs = [allocate_like(LIKE, 16).fill_(value) for value in values]
    assert len(allocator._POOL.blocks) == allocator._MAX_POOL_BLOCKS
    assert torch.stack(outputs).mean(1).tolist() == list(values)


def test_threads_never_share_a_buffer():
    def check_exclusive_use(value):
        return all((allocate_like(LIKE, ROWS, 512).fill_(value) == value).all() for _ in range(30))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(check_exclusive_use, range(4)))


def test_values_written_after_a_resize_do_not_remain_in_a_reused_block(monkeypatch):
    monkeypatch.setattr(allocator, "_POOL", allocator._Pool())
    shape, device = (1 << 20,), torch.device("cpu")
    tensor = allocator.allocate_tensor(shape, torch.uint8, device)
    address = tensor.data_ptr()
    tensor.resize_(tensor.untyped_storage().nbytes()).fill_(7)
    del tensor
    tensor = allocator.allocate_tensor(shape, torch.uint8, device)
    assert tensor.data_ptr() == address
    assert not tensor.resize_(tensor.untyped_storage().nbytes())[shape[0] :].any()


def save_and_load(tensor, directory):
    torch.save(tensor, directory / "tensor.pt")
    return torch.load(directory / "tensor.pt")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_a_block_of_another_dtype_can_be_saved_and_loaded(monkeypatch, tmp_path, dtype):
    monkeypatch.setattr(allocator, "_POOL", allocator._Pool())
    address = allocate_like(LIKE, (1 << 20) + 1, dtype=torch.uint8).data_ptr()
    tensor = allocate_like(LIKE, (1 << 20) // dtype.itemsize, dtype=dtype).normal_()
    assert tensor.data_ptr() == address
    assert torch.equal(save_and_load(tensor, tmp_path), tensor)


def test_a_layer_output_of_an_odd_size_can_be_saved_and_loaded(monkeypatch, tmp_path):
    monkeypatch.setattr(allocator, "_POOL", allocator._Pool())
    out = MeanSAGEConv(128, 100)(torch.randn(5001, 128), torch.randint(5001, (2, 30_000))).detach()
    assert torch.equal(save_and_load(out, tmp_path), out)


@pytest.mark.parametrize("num_nodes", [5001, 9001])  # One chunk, and two.
def test_embeddings_can_be_saved_as_a_weight(tmp_path, num_nodes):
    data = Data(torch.randn(num_nodes, 128), torch.randint(num_nodes, (2, 30_000)))
    z = UnsupervisedSAGE(128, hidden_channels=100).embed(data)
    assert torch.equal(save_and_load(z, tmp_path), z)
    save_model(torch.nn.Embedding.from_pretrained(z), tmp_path / "model.safetensors")
    assert torch.equal(load_file(tmp_path / "model.safetensors")["weight"], z)


@pytest.mark.parametrize("num_nodes", [50, 5001])
def test_a_cpu_layer_ignores_the_default_device(monkeypatch, num_nodes):
    monkeypatch.setattr(allocator, "_POOL", allocator._Pool())
    conv, x = MeanSAGEConv(128, 100), torch.randn(num_nodes, 128)
    edge_index, weight = torch.randint(num_nodes, (2, 300)), torch.rand(300)
    with torch.device("meta"):
        out = conv(x, edge_index, edge_weight=weight)
    assert torch.equal(out, conv(x, edge_index, edge_weight=weight))
