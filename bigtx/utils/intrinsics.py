"""LLVM intrinsics that numba lacks. Each has a Python form, which runs when the compiler is disabled."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

from bigtx.utils.jit import Array, uint64

BLOCK_BYTES = 64  # one for each bit of a word
PREFETCH_DISTANCE = 12  # rows, which take about as long to process as one fetch from memory

type _Definition = tuple[Any, Callable[..., Any]]  # numba's signature, and the function that emits the IR


def prefetch_row(array: Array, row: int) -> None:
    """Ask the processor to fetch `array[row]`. It is only a hint, so `row` may be out of bounds."""


def match_byte_block(data: Array, start: int, byte: int) -> uint64:
    """Return a bit for each byte that equals `byte` in the block at `start`. It must lie within `data`, uint8."""
    return uint64(sum(1 << index for index in range(BLOCK_BYTES) if data[start + index] == byte))


def count_trailing_zeros(bits: uint64) -> int:
    """Return the index of the lowest set bit, or 64 if there is none."""
    return (int(bits) & -int(bits)).bit_length() - 1 if bits else 64


def count_set_bits(bits: uint64) -> int:
    return int(bits).bit_count()


def _compile_prefetch(typing_context: Any, array_type: Any, row_type: Any) -> _Definition:
    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        array = context.make_array(array_type)(context, builder, arguments[0])
        offset = builder.mul(arguments[1], builder.extract_value(array.strides, 0))
        address = cgutils.pointer_add(builder, array.data, offset, cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        is_write, locality, is_data_cache = map(cgutils.int32_t, (0, 3, 1))
        builder.call(function, [address, is_write, locality, is_data_cache])

    return types.void(array_type, types.int64), emit_ir


def _compile_block_match(typing_context: Any, data_type: Any, start_type: Any, byte_type: Any) -> _Definition:
    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(data_type)(context, builder, arguments[0])
        vector_type = ir.VectorType(cgutils.int8_t, BLOCK_BYTES)
        block = builder.load(cgutils.pointer_add(builder, data.data, arguments[1], vector_type.as_pointer()), align=1)
        first_lane = builder.insert_element(vector_type(None), arguments[2], cgutils.int32_t(0))
        all_lanes = builder.shuffle_vector(first_lane, first_lane, ir.VectorType(cgutils.int32_t, BLOCK_BYTES)(None))
        return builder.bitcast(builder.icmp_unsigned("==", block, all_lanes), ir.IntType(BLOCK_BYTES))

    return types.uint64(data_type, types.int64, types.uint8), emit_ir


def _compile_trailing_zeros(typing_context: Any, bits_type: Any) -> _Definition:
    return types.int64(types.uint64), lambda _, builder, __, arguments: builder.cttz(arguments[0], cgutils.false_bit)


def _compile_population_count(typing_context: Any, bits_type: Any) -> _Definition:
    return types.int64(types.uint64), lambda _, builder, __, arguments: builder.ctpop(arguments[0])


def _register_intrinsic(python_function: Callable[..., Any], definition: Callable[..., _Definition]) -> None:
    compiled_function = intrinsic(definition)
    overload(python_function, strict=False)(lambda *types: lambda *arguments: compiled_function(*arguments))


_register_intrinsic(prefetch_row, _compile_prefetch)
_register_intrinsic(match_byte_block, _compile_block_match)
_register_intrinsic(count_trailing_zeros, _compile_trailing_zeros)
_register_intrinsic(count_set_bits, _compile_population_count)
