"""The loops that Numba cannot keep in registers, as LLVM instructions. They check no bounds."""

import itertools
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from pyg_sage_ext.backends.cpu.codegen import (
    BYTE,
    FLOAT,
    HAS_AVX512,
    INT,
    VECTOR,
    VECTOR_LANES,
    ArrayEmitter,
    UInt32Emitter,
    add_product,
    broadcast_value,
    call_llvm,
    emit_widening,
    intrinsic,
    prefetch_line,
    specialize_width,
)
from pyg_sage_ext.backends.formulas import hash_node

MAX_SUM_COLUMNS = 8 * VECTOR_LANES
# A tile takes 24 of AVX-512's 32 registers, or 12 of AVX2's 16. The rest hold the operands.
TILE_HEIGHT, TILE_WIDTH = 6, (4 if HAS_AVX512 else 2) * VECTOR_LANES
# The row this many edges ahead is requested, to hide the memory's latency.
_PREFETCH_EDGES = 16
# The 64-bit keys that are compared at a time. With AVX2, two vectors are faster than one.
KEY_LANES = 8


@intrinsic
def widen_float(_: Any, value: Any) -> Any:
    """Return the float32 of a uint16 (float16) or int16 (bfloat16), and a float unchanged."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit_widening(builder, values[0], value)

    return (types.float32 if value.bitwidth == 16 else value)(value), generate_code


@intrinsic
def hash_node_kernel(_: Any, seed: Any, node: Any) -> Any:
    """Return `hash_node` as a uint32. AVX2 has no instruction for a product of 64-bit lanes."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return hash_node(*(UInt32Emitter(builder, value) for value in values)).value

    return types.uint32(types.int64, types.int64), generate_code


@intrinsic
def multiply_tile(_: Any, a: Any, b: Any, out: Any, accumulate: Any) -> Any:
    """`out = a @ b` in float32, or with `accumulate`, `out += a @ b`.

    `out` is at most `TILE_HEIGHT` x `TILE_WIDTH`. `a`, which may have any strides, must have that
    many rows in memory, and `b` that many columns.
    """

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        a, b, out = map(partial(ArrayEmitter, context, builder), signature.args[:3], values)
        for columns in specialize_width(builder, out.shape[1], TILE_WIDTH):
            cells = list(itertools.product(map(INT, range(TILE_HEIGHT)), columns))
            sums = [cgutils.alloca_once_value(builder, VECTOR(None)) for _ in cells]
            for i, j in cells:
                prefetch_line(builder, out.get_pointer(BYTE, i, j))
            with cgutils.for_range(builder, a.shape[1]) as loop:
                for (i, j), total in zip(cells, sums, strict=True):
                    add_product(
                        builder,
                        total,
                        a.load_broadcast(i, loop.index),
                        b.load_vector(loop.index, j),
                    )
            for (i, j), total in zip(cells, sums, strict=True):
                with builder.if_then(builder.icmp_signed("<", i, out.shape[0])):
                    out.store_vector(i, j, builder.load(total), values[3])

    return types.void(a, b, out, types.boolean), generate_code


@intrinsic
def accumulate_rows(_: Any, out: Any, x: Any, rows: Any, factors: Any) -> Any:
    """`out[i] += factors[i] @ x[rows[i]]` in float32, for each row `i` of `out`.

    `rows` is int64, and `out` has up to `MAX_SUM_COLUMNS` columns, with whole vectors in memory.
    """

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        out, x, rows, factors = map(partial(ArrayEmitter, context, builder), signature.args, values)
        for columns in specialize_width(builder, out.shape[1], MAX_SUM_COLUMNS):
            with cgutils.for_range(builder, out.shape[0]) as outer:
                sums = [
                    cgutils.alloca_once_value(builder, out.load_vector(outer.index, j))
                    for j in columns
                ]
                with cgutils.for_range(builder, rows.shape[1]) as loop:
                    row = builder.load(rows.get_pointer(INT, outer.index, loop.index))
                    factor = factors.load_broadcast(outer.index, loop.index)
                    for j, total in zip(columns, sums, strict=True):
                        add_product(builder, total, factor, x.load_vector(row, j))
                for j, total in zip(columns, sums, strict=True):
                    builder.store(
                        builder.load(total), out.get_pointer(VECTOR, outer.index, j), align=4
                    )

    return types.void(out, x, rows, factors), generate_code


@intrinsic
def sum_sources(_: Any, out: Any, x: Any, col: Any, weight: Any, edges: Any, first: Any) -> Any:
    """`out[c] = sum(weight[e] * x[col[e], c])` in float32, for the (start, stop) of `edges`.

    It writes up to `MAX_SUM_COLUMNS` columns from `first` on. `out` has at least one vector, and
    its last one overlaps the one before. An empty `weight` means a weight of 1. `x` may have 16-bit
    floats.
    """

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        out, x, col, weight = map(
            partial(ArrayEmitter, context, builder), signature.args[:4], values
        )
        (start, stop), first = cgutils.unpack_tuple(builder, values[4]), values[5]
        index_type = ir.IntType(signature.args[2].dtype.bitwidth)

        def clamp_index(index: Any, size: Any, margin: int = 1) -> Any:
            limit = builder.sub(size, INT(margin))
            return builder.select(builder.icmp_signed("<", index, limit), index, limit)

        def load_source(edge: Any) -> Any:
            return builder.sext(builder.load(col.get_pointer(index_type, edge)), INT)

        has_weight = builder.icmp_signed(">", weight.shape[0], INT(0))
        one = builder.bitcast(cgutils.alloca_once_value(builder, FLOAT(1)), weight.data.type)
        weight.data = builder.select(has_weight, weight.data, one)
        weight.strides = [builder.select(has_weight, weight.strides[0], INT(0))]
        # With the arrays shifted, the columns are constants, which take no registers.
        x.data, out.data = builder.gep(x.data, [first]), builder.gep(out.data, [first])
        width = clamp_index(builder.sub(out.shape[0], first), INT(MAX_SUM_COLUMNS), 0)
        for columns in specialize_width(builder, width, MAX_SUM_COLUMNS):
            columns[-1] = builder.sub(width, INT(VECTOR_LANES))
            sums = [cgutils.alloca_once_value(builder, VECTOR(None)) for _ in columns]
            with cgutils.for_range_slice(builder, start, stop, INT(1)) as (edge, _):
                later = load_source(
                    clamp_index(builder.add(edge, INT(_PREFETCH_EDGES)), col.shape[0])
                )
                for j in columns:
                    prefetch_line(builder, x.get_pointer(BYTE, later, j))
                source, factor = load_source(edge), weight.load_broadcast(edge)
                for j, total in zip(columns, sums, strict=True):
                    add_product(builder, total, factor, x.load_vector(source, j))
            for j, total in zip(columns, sums, strict=True):
                builder.store(builder.load(total), out.get_pointer(VECTOR, j), align=4)

    return types.void(
        out, x, col, weight, types.UniTuple(types.int64, 2), types.int64
    ), generate_code


@intrinsic
def prefetch_row(_: Any, matrix: Any, row: Any) -> Any:
    """Start loading `matrix[row]` into the L2 cache, without waiting for it."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        matrix = ArrayEmitter(context, builder, signature.args[0], values[0])
        start = matrix.get_pointer(BYTE, values[1], INT(0))
        with cgutils.for_range_slice(builder, INT(0), matrix.strides[0], INT(64)) as (byte, _):
            prefetch_line(builder, builder.gep(start, [byte]))

    return types.void(matrix, types.int64), generate_code


@intrinsic
def prefetch_item(_: Any, values: Any, index: Any) -> Any:
    """Start loading the cache line of `values[index]`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        array = ArrayEmitter(context, builder, signature.args[0], values[0])
        prefetch_line(builder, array.get_pointer(BYTE, values[1]))

    return types.void(values, types.int64), generate_code


@intrinsic
def select_keys_below(_: Any, keys: Any, limit: Any, out: Any) -> Any:
    """Return how many of the int64 `keys` are below `limit`, and copy those to `out`, if given.

    Both are accessed in whole vectors. The `KEY_LANES` values after `keys` must not be below
    `limit`, and as many values of `out` after the selected ones may be overwritten.
    """

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        keys, vector_type = (
            ArrayEmitter(context, builder, signature.args[0], values[0]),
            ir.VectorType(INT, KEY_LANES),
        )
        limit, count = (
            broadcast_value(builder, values[1], KEY_LANES),
            cgutils.alloca_once_value(builder, INT(0)),
        )
        with cgutils.for_range_slice(builder, INT(0), keys.shape[0], INT(KEY_LANES)) as (i, _):
            vector, size = (
                builder.load(keys.get_pointer(vector_type, i), align=8),
                builder.load(count),
            )
            is_below = builder.icmp_signed("<", vector, limit)
            if signature.args[2] != types.none:
                out = ArrayEmitter(context, builder, signature.args[2], values[2])
                name = f"experimental.vector.compress.v{KEY_LANES}i64"
                selected = call_llvm(builder, name, vector_type, vector, is_below, vector)
                builder.store(selected, out.get_pointer(vector_type, size), align=8)
            bits = builder.zext(builder.bitcast(is_below, ir.IntType(KEY_LANES)), INT)
            builder.store(builder.add(size, builder.ctpop(bits)), count)
        return builder.load(count)

    return types.int64(keys, types.int64, out), generate_code
