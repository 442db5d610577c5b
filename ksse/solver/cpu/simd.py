"""Explicit float32 vectors for Numba.

Numba's own vectoriser gives up on loops that add into shifted slices of one array. LLVM maps these
vectors onto whatever the CPU has: 16 lanes are one AVX-512 register, two of AVX2 or four of NEON.

A vector's width is part of its type. A result is as wide as the first argument that is a vector or
an array of masks (one bit per lane), and has 16 lanes if there is no such argument.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import (
    NativeValue,
    intrinsic,
    models,
    overload,
    register_model,
    typeof_impl,
    unbox,
)

from ksse.affinity import translate

LANES = 16
_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
_FUSE = ("contract",)
_HALF_OCTAVE = 0.346  # just under ln(2) / 2


class _LanesType(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"lanes({width})")


register_model(_LanesType)(
    lambda manager, kind: models.PrimitiveModel(manager, kind, ir.VectorType(_FLOAT, kind.width))
)


class _Builder:
    """An LLVM instruction builder that knows the width of its vectors."""

    def __init__(self, builder: Any, width: int) -> None:
        self._builder, self.width = builder, width
        self.floats, self.ints = ir.VectorType(_FLOAT, width), ir.VectorType(_INT, width)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._builder, name)

    def constant(self, value: float) -> Any:
        return self.floats([value] * self.width)


def _width(kinds: Any) -> int:
    for kind in kinds:
        if isinstance(kind, _LanesType):
            return kind.width
        if isinstance(kind, types.Array) and kind.dtype in types.unsigned_domain:
            return kind.dtype.bitwidth
    return LANES


def _primitive(emit: Callable[..., Any], result: Any = None) -> Any:
    """A Numba function from `emit(builder, *arguments)`. By default it returns a vector.

    Arrays arrive as data pointers, and floats as vectors with that value in every lane.
    """

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vectors = _Builder(builder, _width(signature.args))

        def plain(kind: Any, value: Any) -> Any:
            if isinstance(kind, types.Array):
                return context.make_array(kind)(context, builder, value).data
            if isinstance(kind, types.Float):
                return _splat(vectors, context.cast(builder, value, kind, types.float32))
            if isinstance(kind, types.Integer):
                return context.cast(builder, value, kind, types.int64)
            return kind.text if isinstance(kind, _FormulaType) else value

        value = emit(vectors, *map(plain, signature.args, arguments))
        return context.get_dummy_value() if result is types.none else value

    def typed(*kinds: Any) -> Any:
        return (_LanesType(_width(kinds)) if result is None else result)(*kinds), lower

    by_arity = {
        1: lambda _, a: typed(a),
        2: lambda _, a, b: typed(a, b),
        3: lambda _, a, b, c: typed(a, b, c),
    }
    return intrinsic(by_arity[emit.__code__.co_argcount - 1])


def _splat(builder: Any, scalar: Any) -> Any:
    single = builder.insert_element(builder.floats(None), scalar, _INT(0))
    return builder.shuffle_vector(single, single, builder.ints([0] * builder.width))


def _call(builder: Any, name: str, result: Any, *arguments: Any, **options: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, arguments, **options)


def _vector_at(builder: Any, data: Any, index: Any) -> Any:
    vector = ir.VectorType(data.type.pointee, builder.width)
    return builder.bitcast(builder.gep(data, [index]), vector.as_pointer())


def _load(builder: Any, data: Any, index: Any) -> Any:
    values = builder.load(_vector_at(builder, data, index), align=2)
    return values if values.type == builder.floats else builder.sitofp(values, builder.floats)


def _store(builder: Any, data: Any, index: Any, values: Any) -> None:
    target = _vector_at(builder, data, index)
    if target.type.pointee != builder.floats:
        values = builder.trunc(builder.fptosi(values, builder.ints), target.type.pointee)
    builder.store(values, target, align=2)


def _each_lane(builder: Any, compute: Callable[..., Any], *vectors: Any) -> Any:
    result = builder.floats(None)
    for lane in map(_INT, range(builder.width)):
        value = compute(*(builder.extract_element(vector, lane) for vector in vectors))
        result = builder.insert_element(result, value, lane)
    return result


def _gather(builder: Any, data: Any, indices: Any, first: Any) -> Any:
    result = builder.floats(None)
    for lane in range(builder.width):
        index = builder.load(builder.gep(indices, [builder.add(first, first.type(lane))]))
        result = builder.insert_element(
            result, builder.load(builder.gep(data, [index])), _INT(lane)
        )
    return result


def _prefetch_next(builder: Any, _: Any, data: Any, index: Any) -> None:
    for lane in range(builder.width + LANES, 2 * builder.width + LANES, LANES):
        element = builder.gep(data, [builder.add(index, index.type(lane))])
        address = builder.bitcast(element, cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _INT(0), _INT(3), _INT(1))


def _branch(builder: Any, is_rare: Any, rare: Callable[[], Any], usual: Callable[[], Any]) -> Any:
    """The vector that `rare` or `usual` emits. Unlike a select, it computes only one of them."""
    ends = []
    with builder.if_else(is_rare, likely=False) as branches:
        for branch, emit in zip(branches, (rare, usual), strict=True):
            with branch:
                ends.append((emit(), builder.block))
    result = builder.phi(builder.floats)
    for end in ends:
        result.add_incoming(*end)
    return result


def _keep(builder: Any, values: Any, mask: Any) -> Any:
    bits = builder.trunc(mask, ir.IntType(builder.width))

    def masked() -> Any:
        chosen = builder.bitcast(bits, ir.VectorType(ir.IntType(1), builder.width))
        return builder.select(chosen, values, builder.constant(0))

    # Nearly all packets are full, and without AVX-512 a mask takes four instructions a register.
    return _branch(
        builder, builder.icmp_unsigned("!=", bits, bits.type(-1)), masked, lambda: values
    )


def _maximum(builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


def _clamp(builder: Any, values: Any, low: Any, high: Any) -> Any:
    values = builder.select(builder.fcmp_ordered("<", values, high), values, high)
    return _maximum(builder, values, low)


def _exceeds(builder: Any, values: Any, limit: Any) -> Any:
    bits = ir.IntType(builder.width)
    above = builder.bitcast(builder.fcmp_ordered(">", values, limit), bits)
    return builder.icmp_unsigned("!=", above, bits(0))


def _total(builder: Any, values: Any) -> Any:
    name = f"llvm.vector.reduce.fadd.v{builder.width}f32"
    return _call(builder, name, _FLOAT, _FLOAT(0), values, fastmath=("reassoc",))


def _greatest(builder: Any, values: Any) -> Any:
    return _call(builder, f"llvm.vector.reduce.fmax.v{builder.width}f32", _FLOAT, values)


def _lanewise(builder: Any, name: str, *vectors: Any) -> Any:
    return _call(builder, f"llvm.{name}.v{builder.width}f32", builder.floats, *vectors)


def _exponential(builder: Any, values: Any, less: float) -> Any:
    """exp(values) - less, with full relative accuracy near 0 when `less` is 1."""
    constant = builder.constant

    def fma(a: Any, b: Any, c: Any) -> Any:
        return builder.fadd(builder.fmul(a, b, flags=_FUSE), c, flags=_FUSE)

    def series(rest: Any) -> Any:
        """expm1 within half an octave of 0."""
        result = constant(1 / math.factorial(7))
        for order in range(6, 0, -1):
            result = fma(result, rest, constant(1 / math.factorial(order)))
        return builder.fmul(result, rest)

    def reduced() -> Any:
        bounded = _clamp(builder, values, constant(-80), constant(88))
        octave = _lanewise(builder, "rint", builder.fmul(bounded, constant(1 / math.log(2))))
        # ln 2 in two parts, the first so short that its multiples are exact.
        rest = fma(octave, constant(-355 / 512), bounded)
        rest = fma(octave, constant(355 / 512 - math.log(2)), rest)
        bias, mantissa_bits = (builder.ints([value] * builder.width) for value in (127, 23))
        exponent = builder.add(builder.fptosi(octave, builder.ints), bias)
        power = builder.bitcast(builder.shl(exponent, mantissa_bits), builder.floats)
        return fma(series(rest), power, builder.fsub(power, constant(less)))

    def direct() -> Any:
        return series(values) if less == 1 else builder.fadd(series(values), constant(1 - less))

    # Under a wide affinity most packets need no reduction. Both routes give the same bits.
    is_far = _exceeds(builder, _lanewise(builder, "fabs", values), constant(_HALF_OCTAVE))
    return _branch(builder, is_far, reduced, direct)


def _apply(builder: Any, name: str, *operands: Any) -> Any:
    if name in ("add", "sub", "mul", "div"):
        return getattr(builder, f"f{name}")(*operands, flags=_FUSE)
    if name == "neg":
        return builder.fneg(*operands)
    if name == "sqrt":
        return _lanewise(builder, "sqrt", *operands)
    if name in ("exp", "expm1"):
        return _exponential(builder, operands[0], less=float(name == "expm1"))
    return _each_lane(builder, lambda *lane: _call(builder, f"{name}f", _FLOAT, *lane), *operands)


def _similarity(builder: Any, formula: str, difference: Any) -> Any:
    distance = _lanewise(builder, "fabs", difference)
    return translate(formula, distance, builder.constant, lambda *term: _apply(builder, *term))


width = _primitive(lambda builder, _: ir.IntType(64)(builder.width), types.int64)
splat = _primitive(lambda builder, value: value)
zeros_like = _primitive(lambda builder, _: builder.constant(0))
# Arrays hold float32 or int16. Values stored as int16 must be whole numbers in its range.
holds_floats = _primitive(lambda _, data: ir.IntType(1)(data.type.pointee == _FLOAT), types.boolean)
load = _primitive(_load)
load_like = _primitive(lambda builder, _, data, index: _load(builder, data, index))
store = _primitive(_store, types.none)
# Fetches the vector after the one at an index. It is harmless past the end of an array.
prefetch_next = _primitive(_prefetch_next, types.none)
gather = _primitive(_gather)
keep = _primitive(_keep)  # zero the lanes whose bit of the mask is clear
clamp = _primitive(_clamp)
maximum = _primitive(_maximum)
exceeds = _primitive(_exceeds, types.boolean)  # in any lane
total = _primitive(_total, types.float32)
greatest = _primitive(_greatest, types.float32)
sqrt = _primitive(lambda builder, values: _lanewise(builder, "sqrt", values))
rint = _primitive(lambda builder, values: _lanewise(builder, "rint", values))
absolute = _primitive(lambda builder, values: _lanewise(builder, "fabs", values))
copysign = _primitive(lambda builder, size, sign: _lanewise(builder, "copysign", size, sign))
expm1 = _primitive(lambda builder, values: _exponential(builder, values, less=1))
similarity = _primitive(_similarity)


def _overload_arithmetic(python_operator: Any, name: str) -> None:
    compute = _primitive(lambda builder, a, b: _apply(builder, name, a, b))

    @overload(python_operator)
    def choose(a, b):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
        others = [kind for kind in (a, b) if not isinstance(kind, _LanesType)]
        if len(others) < 2 and all(kind in types.real_domain for kind in others):
            return lambda a, b: compute(a, b)
        return None


for _name, _operators in {
    "add": (operator.add, operator.iadd),
    "sub": (operator.sub,),
    "mul": (operator.mul,),
    "div": (operator.truediv,),
}.items():
    for _operator in _operators:
        _overload_arithmetic(_operator, _name)


@dataclass(frozen=True)
class Formula:
    """An affinity's formula as a kernel argument.

    Its text is part of its Numba type, so each formula is inlined and cached by itself.
    """

    text: str


class _FormulaType(types.Opaque):
    def __init__(self, text: str) -> None:
        self.text = text
        super().__init__(f"formula({text})")


register_model(_FormulaType)(models.OpaqueModel)
typeof_impl.register(Formula)(lambda value, _: _FormulaType(value.text))
unbox(_FormulaType)(lambda _, __, unboxer: NativeValue(unboxer.context.get_dummy_value()))
