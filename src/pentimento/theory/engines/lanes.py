"""A Numba type that holds one number from each of several runs, so that one instruction advances them all.

A kernel written with it reads like scalar code. Nothing here reorders arithmetic, so a run gives the same
bits whether it has the kernel to itself or shares it.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable
from numba.np.arrayobj import populate_array

intrinsic: Any = extending.intrinsic  # Its stubs count the typing context as an argument of each call.


class Lanes(types.Type):
    """`width` numbers in SIMD registers, of 64 or 32 `bits`."""

    def __init__(self, width: int, bits: int = 64) -> None:
        self.width, self.bits = width, bits
        super().__init__(name=f"Lanes{width}x{bits}")


def _numbers(bits: int, width: int) -> Any:
    return ir.VectorType(ir.DoubleType() if bits == 64 else ir.FloatType(), width)


def _bits_of(vector: Any) -> int:
    return 64 if vector.element == ir.DoubleType() else 32


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, _numbers(lanes.bits, lanes.width))


def aligned(array: np.ndarray) -> np.ndarray:
    """A C-ordered copy that starts on a cache line. A register that straddles two takes far longer to load."""
    room = np.empty(array.nbytes + 64, np.uint8)
    copy = room[-room.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@intrinsic
def as_lanes(_: Any, array: Any, width: Any) -> Any:
    """View a C-ordered float array (..., len(width)) as an array (...) of lanes. `width` is any tuple."""
    viewed = types.Array(Lanes(len(width)), array.ndim - 1, "C", aligned=False)

    def build(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        source = context.make_array(array)(context, builder, arguments[0])
        view = context.make_array(viewed)(context, builder)
        populate_array(
            view,
            data=builder.bitcast(source.data, view.data.type),
            shape=cgutils.unpack_tuple(builder, source.shape)[:-1],
            strides=cgutils.unpack_tuple(builder, source.strides)[:-1],
            itemsize=8 * len(width),
            meminfo=None,  # The caller's array outlives the view.
        )
        return view._getvalue()

    return viewed(array, width), build


def _lanewise(emit: Callable[..., Any]) -> Callable[..., Any]:
    """The typing of an operation on lanes and scalars. Each scalar is copied into every lane."""

    def typing(*kinds: Any) -> Any:
        lanes = next(kind for kind in kinds if isinstance(kind, Lanes))

        def build(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            def spread(value: Any, kind: Any) -> Any:
                scalar = context.cast(builder, value, kind, types.float64 if lanes.bits == 64 else types.float32)
                vector = context.get_value_type(lanes)(None)
                for lane in range(lanes.width):
                    vector = builder.insert_element(vector, scalar, ir.IntType(32)(lane))
                return vector

            pairs = zip(arguments, kinds, strict=True)
            return emit(builder, *(value if kind == lanes else spread(value, kind) for value, kind in pairs))

        return lanes(*kinds), build

    return typing


def _llvm(name: str) -> Callable[..., Any]:
    def emit(builder: Any, *values: Any) -> Any:
        vector = values[0].type
        signature = ir.FunctionType(vector, [vector] * len(values))
        intrinsic_name = f"llvm.{name}.v{vector.count}f{_bits_of(vector)}"
        function = cgutils.get_or_insert_function(builder.module, signature, intrinsic_name)
        return builder.call(function, values)

    return emit


def _operator(symbol: Any, instruction: str) -> None:
    typing = _lanewise(lambda builder, a, b: getattr(builder, instruction)(a, b))

    @type_callable(symbol)
    def _(_: Any) -> Any:
        return lambda a, b: next((kind for kind in (a, b) if isinstance(kind, Lanes)), None)

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return typing(*signature.args)[1](context, builder, signature, arguments)

    for kinds in ((Lanes, Lanes), (Lanes, types.Float), (types.Float, Lanes)):
        lower_builtin(symbol, *kinds)(lower)


_operator(operator.add, "fadd")
_operator(operator.sub, "fsub")
_operator(operator.mul, "fmul")
_operator(operator.truediv, "fdiv")


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a·b + c."""
    return _lanewise(_llvm("fmuladd"))(a, b, c)


@intrinsic
def sqrt(_: Any, a: Any) -> Any:
    """√a."""
    return _lanewise(_llvm("sqrt"))(a)


@intrinsic
def fabs(_: Any, a: Any) -> Any:
    """|a|."""
    return _lanewise(_llvm("fabs"))(a)


@intrinsic
def if_above(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`then` where a > b, and `otherwise` elsewhere."""

    def emit(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", a, b), then, otherwise)

    return _lanewise(emit)(a, b, then, otherwise)


@intrinsic
def low_bits_as_exponent(_: Any, a: Any) -> Any:
    """The double whose sign and exponent fields are the lowest twelve bits of a."""

    def emit(builder: Any, a: Any) -> Any:
        integers = ir.VectorType(ir.IntType(64), a.type.count)
        return builder.bitcast(builder.shl(builder.bitcast(a, integers), integers([52] * a.type.count)), a.type)

    return _lanewise(emit)(a)


def _words(builder: Any, a: Any) -> Any:
    return builder.bitcast(a, ir.VectorType(ir.IntType(_bits_of(a.type)), a.type.count))


def _each(like: Any, number: int) -> Any:
    return like.type([number] * like.type.count)


def on_bits(change: Callable[[Any, Any, Callable[[int], Any]], Any]) -> Any:
    """An operation on lanes that hold integers. `change` gets the builder, those, and a maker of constants."""

    def emit(builder: Any, a: Any) -> Any:
        words = _words(builder, a)
        return builder.bitcast(change(builder, words, lambda number: _each(words, number)), a.type)

    return intrinsic(lambda _, a: _lanewise(emit)(a))


def as_numbers(builder: Any, words: Any) -> Any:
    """For `on_bits`: signed integers as numbers of the same size."""
    return builder.sitofp(words, _numbers(words.type.element.width, words.type.count))


@intrinsic
def halves(_: Any, a: Any) -> Any:
    """The upper and the lower 32 bits of each lane."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        words, narrow = _words(builder, arguments[0]), ir.VectorType(ir.IntType(32), a.width)
        parts = (builder.trunc(each, narrow) for each in (builder.lshr(words, _each(words, 32)), words))
        numbers = [builder.bitcast(part, _numbers(32, a.width)) for part in parts]
        return context.make_tuple(builder, signature.return_type, numbers)

    return types.UniTuple(Lanes(a.width, 32), 2)(a), build


@intrinsic
def double(_: Any, a: Any) -> Any:
    """Numbers of 32 bits as those of 64."""
    return Lanes(a.width)(a), lambda context, builder, _, arguments: builder.fpext(arguments[0], _numbers(64, a.width))


@intrinsic
def not_below(_: Any, a: Any, b: Any) -> Any:
    """An integer with a bit set for each lane in which a ≥ b."""

    def build(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        mask = builder.bitcast(builder.fcmp_ordered(">=", *arguments), ir.IntType(a.width))
        return builder.zext(mask, ir.IntType(64))

    return types.int64(a, b), build
