"""The sizes at which the ops change their algorithm. Each backend has its own."""

import math
from dataclasses import dataclass

# The GPU holds a node's sample in registers. A larger one is drawn by `reference`.
MAX_FANOUT = 64


@dataclass
class Tuning:
    """The defaults suit a GPU, on which tiles serve only to bound memory."""

    tile_rows: int = 1 << 18
    # Multiplications from which a linear map is computed tile by tile.
    min_tiled_linear_work: float = math.inf
    # Elements from which L2 normalisation, with any ReLU before it, is one kernel.
    min_fused_normalize_size: float = math.inf
    # The same for ReLU and layer normalisation.
    min_fused_layer_norm_size: float = math.inf
    # Input channels from which the pooling weight's gradient reads only the argmax rows.
    min_sparse_grad_channels: float = math.inf
    # Elements from which the gradients of sources and targets are summed in place.
    min_shared_grad_size: int = 1 << 18
    # LSTM activations up to this size are saved. Larger ones are recomputed in groups of the next
    # size, which costs a fifth more.
    max_lstm_saved_size: int = 1 << 29
    lstm_group_size: int = 1 << 26
    # A factor on the size of the chunks of inference, each of which costs a GPU its launches.
    chunk_factor: int = 1
    # A larger per-node buffer is a temporary file, whose pages the system can evict.
    max_buffer_bytes: float = math.inf
    # Whether the data modules use layer-neighbour sampling. It reads every neighbour's index, which
    # pays only where the features' arithmetic is the larger cost.
    prefers_layer_sampling: bool = False
    # Steps between checks that the loss is finite. Each waits for the device.
    loss_check_interval: int = 100
    # Whether the sum and maximum take 16-bit activations, which are otherwise converted first.
    supports_half: bool = False
    # Whether training steps are padded to fixed shapes, and replayed as CUDA graphs.
    replays_steps: bool = False
    # Whether forked loader workers can read the backend's tensors.
    supports_workers: bool = False
