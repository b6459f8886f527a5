"""Emission of LLVM vector instructions, for the intrinsics."""

from collections.abc import Iterator
from functools import partialmethod
from typing import Any, Self

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.registry import cpu_target

# Callers omit the first argument, which a type checker would report.
intrinsic: Any = extending.intrinsic

# Numba's cache is keyed by these features, so a cached kernel always has this vector width.
_CPU_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
HAS_AVX512, HAS_AVX2 = "+avx512f" in _CPU_FEATURES, "+avx2" in _CPU_FEATURES
_HAS_F16C = "+f16c" in _CPU_FEATURES
VECTOR_LANES = 16 if HAS_AVX512 else 8
CACHE_LINE_FLOATS = 16
INT, INT32, BYTE, FLOAT = ir.IntType(64), ir.IntType(32), ir.IntType(8), ir.FloatType()
VECTOR = ir.VectorType(FLOAT, VECTOR_LANES)


def specialize_width(builder: Any, width: Any, limit: int) -> Iterator[list[Any]]:
    """Yield the first columns of one vector, of two, and so on. Only the code for `width` runs."""
    vector_count = builder.udiv(builder.add(width, INT(VECTOR_LANES - 1)), INT(VECTOR_LANES))
    for count in range(1, limit // VECTOR_LANES + 1):
        with builder.if_then(builder.icmp_signed("==", vector_count, INT(count))):
            yield [INT(n * VECTOR_LANES) for n in range(count)]


def add_product(builder: Any, total: Any, a: Any, b: Any) -> None:
    """Add `a * b` to the variable `total`, as one fused instruction."""
    product = builder.fmul(a, b, flags=["contract"])
    builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)


def emit_widening(builder: Any, value: Any, dtype: Any) -> Any:
    """Return a scalar or vector in float32: uint16 holds float16's bits, and int16 bfloat16's.

    A `value` of any other `dtype` is returned unchanged.
    """
    if dtype not in (types.uint16, types.int16):
        return value
    half_type, int_type, float_type = (
        ir.VectorType(element, value.type.count) if value.type != ir.IntType(16) else element
        for element in (ir.HalfType(), INT32, FLOAT)
    )
    bits = builder.shl(builder.zext(value, int_type), int_type(16))
    if dtype == types.int16:
        return builder.bitcast(bits, float_type)
    if _HAS_F16C:
        return builder.fpext(builder.bitcast(value, half_type), float_type)
    # Without F16C, `fpext` is a call for each value, which depends on the C runtime to provide it.
    shifted = builder.bitcast(
        builder.lshr(builder.and_(bits, int_type(0x7FFF0000)), int_type(3)), float_type
    )
    magnitude = builder.fmul(shifted, float_type(2.0**112))  # The exponents' biases differ by 112.
    is_finite = builder.fcmp_ordered("<", magnitude, float_type(2.0**16))
    exponent = builder.select(is_finite, int_type(0), int_type(0x7F800000))
    high_bits = builder.or_(builder.and_(bits, int_type(-(1 << 31))), exponent)
    return builder.bitcast(builder.or_(builder.bitcast(magnitude, int_type), high_bits), float_type)


def broadcast_value(builder: Any, value: Any, lanes: int = VECTOR_LANES) -> Any:
    """Return a vector with `value` in each of its `lanes`."""
    vector = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, INT(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(INT32, lanes)(None))


def call_llvm(builder: Any, name: str, result_type: Any, *arguments: Any) -> Any:
    """Call the LLVM intrinsic `name`."""
    function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}")
    return builder.call(function, arguments)


def prefetch_line(builder: Any, pointer: Any) -> None:
    """Start loading the cache line at `pointer` into the L2 cache."""
    read_into_l2 = [INT32(flag) for flag in (0, 2, 1)]
    call_llvm(builder, "prefetch.p0", ir.VoidType(), pointer, *read_into_l2)


class UInt32Emitter:
    """Emits Python's operators as unsigned 32-bit arithmetic, which Numba would do in 64 bits."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, builder.trunc(value, INT32)

    def _emit_instruction(self, instruction: str, other: Any) -> Self:
        operand = INT32(other) if isinstance(other, int) else other.value
        return type(self)(self.builder, getattr(self.builder, instruction)(self.value, operand))

    __add__, __mul__ = (
        partialmethod(_emit_instruction, "add"),
        partialmethod(_emit_instruction, "mul"),
    )
    __and__, __xor__ = (
        partialmethod(_emit_instruction, "and_"),
        partialmethod(_emit_instruction, "xor"),
    )
    __rshift__ = partialmethod(_emit_instruction, "lshr")


class ArrayEmitter:
    """Emits the address arithmetic and loads of one Numba array."""

    def __init__(self, context: Any, builder: Any, array_type: Any, value: Any) -> None:
        array = context.make_array(array_type)(context, builder, value)
        self.builder, self.data, self.dtype = builder, array.data, array_type.dtype
        self.shape = cgutils.unpack_tuple(builder, array.shape)
        self.strides = cgutils.unpack_tuple(builder, array.strides)
        if array_type.layout == "C":  # A constant stride frees a register.
            self.strides[-1] = INT(array_type.dtype.bitwidth // 8)

    def get_pointer(self, element_type: Any, *index: Any) -> Any:
        pointer = self.builder.bitcast(self.data, BYTE.as_pointer())
        for position, stride in zip(index, self.strides, strict=True):
            pointer = self.builder.gep(pointer, [self.builder.mul(position, stride)])
        return self.builder.bitcast(pointer, element_type.as_pointer())

    def load_vector(self, *index: Any) -> Any:
        """Load the `VECTOR_LANES` values that start at `index`, in float32."""
        builder, element = self.builder, ir.IntType(16) if self.dtype.bitwidth == 16 else FLOAT
        first = builder.gep(self.get_pointer(element, *index[:-1], INT(0)), index[-1:])
        pointer = builder.bitcast(first, ir.VectorType(element, VECTOR_LANES).as_pointer())
        return emit_widening(builder, builder.load(pointer, align=2), self.dtype)

    def load_broadcast(self, *index: Any) -> Any:
        """Load the value at `index` into every lane."""
        return broadcast_value(self.builder, self.builder.load(self.get_pointer(FLOAT, *index)))

    def store_vector(self, i: Any, j: Any, vector: Any, accumulate: Any) -> None:
        """Store or add as much of `vector` as fits in the row `i`, from the column `j` on."""
        builder, remaining = self.builder, self.builder.sub(self.shape[1], j)

        def store_value(value: Any, column: Any) -> None:
            pointer = self.get_pointer(value.type, i, column)
            with builder.if_else(accumulate) as (accumulate_branch, overwrite_branch):
                with accumulate_branch:
                    builder.store(
                        builder.fadd(builder.load(pointer, align=4), value), pointer, align=4
                    )
                with overwrite_branch:
                    builder.store(value, pointer, align=4)

        with builder.if_else(builder.icmp_signed(">=", remaining, INT(VECTOR_LANES))) as (
            full_vector,
            partial_vector,
        ):
            with full_vector:
                store_value(vector, j)
            with partial_vector, cgutils.for_range(builder, remaining) as loop:
                store_value(builder.extract_element(vector, loop.index), builder.add(j, loop.index))
