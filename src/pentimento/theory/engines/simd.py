"""A Numba type for SIMD vectors. Each lane holds a number from another run, so one instruction advances them all.

A kernel written with it reads like scalar code. Nothing here reorders arithmetic, so a run gives the same
bits whether it has the kernel to itself or shares it.

An intrinsic is called with the *types* of its arguments, and returns its signature with a `codegen` function that
emits the LLVM instructions.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable
from numba.np.arrayobj import populate_array

intrinsic: Any = extending.intrinsic  # Its stubs count the typing context as an argument of each call.

_CACHE_LINE_BYTES = 64


class Vector(types.Type):
    """The type of `n_lanes` floats in SIMD registers, of 64 or 32 `bits` each."""

    def __init__(self, n_lanes: int, bits: int = 64) -> None:
        self.n_lanes = n_lanes
        self.bits = bits
        super().__init__(name=f"Vector{n_lanes}x{bits}")


def _llvm_float_vector(bits: int, n_lanes: int) -> Any:
    return ir.VectorType(ir.DoubleType() if bits == 64 else ir.FloatType(), n_lanes)


def _get_float_bits(llvm_vector: Any) -> int:
    return 64 if llvm_vector.element == ir.DoubleType() else 32


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, _llvm_float_vector(vector.bits, vector.n_lanes))


def copy_aligned(array: np.ndarray) -> np.ndarray:
    """Make a C-ordered copy that starts on a cache line. A register that straddles two takes far longer to load."""
    buffer = np.empty(array.nbytes + _CACHE_LINE_BYTES, np.uint8)
    offset = -buffer.ctypes.data % _CACHE_LINE_BYTES
    copy = buffer[offset : offset + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@intrinsic
def view_as_vectors(_: Any, array: Any, lanes: Any) -> Any:
    """View a C-ordered float array (..., len(lanes)) as an array (...) of vectors.

    `lanes` is any tuple. Only its length matters, which is part of its type, and so is known when compiling.
    """
    view_type = types.Array(Vector(len(lanes)), array.ndim - 1, "C", aligned=False)

    def codegen(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        source = context.make_array(array)(context, builder, arguments[0])
        view = context.make_array(view_type)(context, builder)
        populate_array(
            view,
            data=builder.bitcast(source.data, view.data.type),
            shape=cgutils.unpack_tuple(builder, source.shape)[:-1],
            strides=cgutils.unpack_tuple(builder, source.strides)[:-1],
            itemsize=8 * len(lanes),
            meminfo=None,  # The caller's array outlives the view.
        )
        return view._getvalue()

    return view_type(array, lanes), codegen


def _find_vector_type(*argument_types: Any) -> Any:
    """Return the first of these types that is a vector, or None."""
    return next((argument_type for argument_type in argument_types if isinstance(argument_type, Vector)), None)


def _broadcast(context: Any, builder: Any, scalar: Any, scalar_type: Any, vector_type: Vector) -> Any:
    """Emit a vector that has `scalar` in every lane."""
    element_type = types.float64 if vector_type.bits == 64 else types.float32
    element = context.cast(builder, scalar, scalar_type, element_type)
    vector = context.get_value_type(vector_type)(None)
    for lane in range(vector_type.n_lanes):
        vector = builder.insert_element(vector, element, ir.IntType(32)(lane))
    return vector


def _define_lanewise(emit: Callable[..., Any], *argument_types: Any) -> Any:
    """Return the signature and `codegen` of an operation on vectors and scalars. Scalars are broadcast.

    `emit(builder, *vectors)` writes the operation itself.
    """
    vector_type = _find_vector_type(*argument_types)

    def codegen(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        vectors = [
            value if value_type == vector_type else _broadcast(context, builder, value, value_type, vector_type)
            for value, value_type in zip(arguments, argument_types, strict=True)
        ]
        return emit(builder, *vectors)

    return vector_type(*argument_types), codegen


def _emit_llvm_call(name: str, builder: Any, *vectors: Any) -> Any:
    """Emit a call of LLVM's own function of this name."""
    vector_type = vectors[0].type
    signature = ir.FunctionType(vector_type, [vector_type] * len(vectors))
    full_name = f"llvm.{name}.v{vector_type.count}f{_get_float_bits(vector_type)}"
    function = cgutils.get_or_insert_function(builder.module, signature, full_name)
    return builder.call(function, vectors)


def _register_operator(python_operator: Any, instruction: str) -> None:
    """Let an arithmetic operator take two vectors, or a vector and a float."""

    @type_callable(python_operator)
    def _(_: Any) -> Any:
        return lambda a, b: _find_vector_type(a, b)

    def emit(builder: Any, a: Any, b: Any) -> Any:
        return getattr(builder, instruction)(a, b)

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        _, codegen = _define_lanewise(emit, *signature.args)
        return codegen(context, builder, signature, arguments)

    for operand_types in ((Vector, Vector), (Vector, types.Float), (types.Float, Vector)):
        lower_builtin(python_operator, *operand_types)(lower)


_register_operator(operator.add, "fadd")
_register_operator(operator.sub, "fsub")
_register_operator(operator.mul, "fmul")
_register_operator(operator.truediv, "fdiv")


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Compute a·b + c."""
    return _define_lanewise(partial(_emit_llvm_call, "fmuladd"), a, b, c)


@intrinsic
def sqrt(_: Any, a: Any) -> Any:
    """Compute √a."""
    return _define_lanewise(partial(_emit_llvm_call, "sqrt"), a)


@intrinsic
def fabs(_: Any, a: Any) -> Any:
    """Compute |a|."""
    return _define_lanewise(partial(_emit_llvm_call, "fabs"), a)


@intrinsic
def where_greater(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """Select `then` where a > b, and `otherwise` elsewhere."""

    def emit(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", a, b), then, otherwise)

    return _define_lanewise(emit, a, b, then, otherwise)


@intrinsic
def mask_greater_equal(_: Any, a: Any, b: Any) -> Any:
    """Return an integer with a bit set for each lane in which a ≥ b."""

    def codegen(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        mask = builder.bitcast(builder.fcmp_ordered(">=", *arguments), ir.IntType(a.n_lanes))
        return builder.zext(mask, ir.IntType(64))

    return types.int64(a, b), codegen


@intrinsic
def to_float64(_: Any, a: Any) -> Any:
    """Convert floats of 32 bits to floats of 64."""

    def codegen(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.fpext(arguments[0], _llvm_float_vector(64, a.n_lanes))

    return Vector(a.n_lanes)(a), codegen


def _emit_as_integers(builder: Any, floats: Any) -> Any:
    """Reinterpret a vector's bits as integers of the same size."""
    integer_type = ir.IntType(_get_float_bits(floats.type))
    return builder.bitcast(floats, ir.VectorType(integer_type, floats.type.count))


def _make_constant_like(vector: Any, number: int) -> Any:
    return vector.type([number] * vector.type.count)


def emit_int_to_float(builder: Any, words: Any) -> Any:
    """Convert signed integers to floats of the same size, within an `integer_operation`."""
    return builder.sitofp(words, _llvm_float_vector(words.type.element.width, words.type.count))


def integer_operation(emit_on_words: Callable[[Any, Any, Callable[[int], Any]], Any]) -> Any:
    """Make an intrinsic of one vector that treats the bits of its lanes as integers.

    The decorated function gets the LLVM builder, those integers, and a function that makes constants like them.
    """

    def emit(builder: Any, a: Any) -> Any:
        words = _emit_as_integers(builder, a)
        result = emit_on_words(builder, words, partial(_make_constant_like, words))
        return builder.bitcast(result, a.type)

    return intrinsic(lambda _, a: _define_lanewise(emit, a))


@integer_operation
def low_bits_as_exponent(builder: Any, words: Any, constant: Any) -> Any:
    """Make the double whose sign and exponent fields are the lowest twelve bits of the argument."""
    return builder.shl(words, constant(52))


@intrinsic
def split_halves(_: Any, a: Any) -> Any:
    """Return the upper and the lower 32 bits of each lane."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        words = _emit_as_integers(builder, arguments[0])
        shifted = builder.lshr(words, _make_constant_like(words, 32))
        halves = []
        for source in (shifted, words):
            low_bits = builder.trunc(source, ir.VectorType(ir.IntType(32), a.n_lanes))
            halves.append(builder.bitcast(low_bits, _llvm_float_vector(32, a.n_lanes)))
        return context.make_tuple(builder, signature.return_type, halves)

    return types.UniTuple(Vector(a.n_lanes, 32), 2)(a), codegen
