"""Explicit 16-lane float32 vectors for Numba.

Numba's own vectoriser gives up on loops that add into shifted slices of one array. LLVM maps these
vectors onto whatever the CPU has: one AVX-512 register, two of AVX2 or four of NEON.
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
_FLOATS, _INTS = ir.VectorType(_FLOAT, LANES), ir.VectorType(_INT, LANES)
_BITS = ir.IntType(LANES)
_FUSE = ("contract",)


class _LanesType(types.Type):
    pass


lanes = _LanesType("lanes")
register_model(_LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def _primitive(result: Any, emit: Callable[..., Any]) -> Any:
    """A Numba function from `emit(builder, *arguments)`, which may take up to three.

    Arrays arrive as data pointers, and floats as vectors with that value in every lane.
    """

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def plain(kind: Any, value: Any) -> Any:
            if isinstance(kind, types.Array):
                return context.make_array(kind)(context, builder, value).data
            if isinstance(kind, types.Float):
                return _splat(builder, context.cast(builder, value, kind, types.float32))
            if isinstance(kind, types.Integer):
                return context.cast(builder, value, kind, types.int64)
            return kind.text if isinstance(kind, _FormulaType) else value

        value = emit(builder, *map(plain, signature.args, arguments))
        return context.get_dummy_value() if result is types.none else value

    by_arity = {
        1: lambda _, a: (result(a), lower),
        2: lambda _, a, b: (result(a, b), lower),
        3: lambda _, a, b, c: (result(a, b, c), lower),
    }
    return intrinsic(by_arity[emit.__code__.co_argcount - 1])


def _splat(builder: Any, scalar: Any) -> Any:
    single = builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, _INT(0))
    return builder.shuffle_vector(single, single, _INTS([0] * LANES))


def _constant(value: float) -> Any:
    return _FLOATS([value] * LANES)


def _call(builder: Any, name: str, result: Any, *arguments: Any, **options: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, arguments, **options)


def _vector_at(builder: Any, data: Any, index: Any) -> Any:
    return builder.bitcast(builder.gep(data, [index]), _FLOATS.as_pointer())


def _each_lane(builder: Any, compute: Callable[..., Any], *vectors: Any) -> Any:
    result = _FLOATS(None)
    for lane in map(_INT, range(LANES)):
        value = compute(*(builder.extract_element(vector, lane) for vector in vectors))
        result = builder.insert_element(result, value, lane)
    return result


def _gather(builder: Any, data: Any, indices: Any, first: Any) -> Any:
    result = _FLOATS(None)
    for lane in range(LANES):
        index = builder.load(builder.gep(indices, [builder.add(first, first.type(lane))]))
        result = builder.insert_element(
            result, builder.load(builder.gep(data, [index])), _INT(lane)
        )
    return result


def _prefetch(builder: Any, data: Any, index: Any) -> None:
    address = builder.bitcast(builder.gep(data, [index]), cgutils.voidptr_t)
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _INT(0), _INT(3), _INT(1))


def _keep(builder: Any, values: Any, mask: Any) -> Any:
    chosen = builder.bitcast(builder.trunc(mask, _BITS), ir.VectorType(ir.IntType(1), LANES))
    return builder.select(chosen, values, _constant(0))


def _clamp(builder: Any, values: Any, low: Any, high: Any) -> Any:
    values = builder.select(builder.fcmp_ordered("<", values, high), values, high)
    return builder.select(builder.fcmp_ordered(">", values, low), values, low)


def _exceeds(builder: Any, values: Any, limit: Any) -> Any:
    above = builder.bitcast(builder.fcmp_ordered(">", values, limit), _BITS)
    return builder.icmp_unsigned("!=", above, _BITS(0))


def _total(builder: Any, values: Any) -> Any:
    name = f"llvm.vector.reduce.fadd.v{LANES}f32"
    return _call(builder, name, _FLOAT, _FLOAT(0), values, fastmath=("reassoc",))


def _unary(name: str) -> Callable[[Any, Any], Any]:
    return lambda builder, values: _call(builder, f"llvm.{name}.v{LANES}f32", _FLOATS, values)


def _exponential(builder: Any, values: Any, less: float) -> Any:
    """exp(values) - less, with full relative accuracy near 0 when `less` is 1."""

    def fma(a: Any, b: Any, c: Any) -> Any:
        return builder.fadd(builder.fmul(a, b, flags=_FUSE), c, flags=_FUSE)

    values = _clamp(builder, values, _constant(-80), _constant(88))
    octave = _unary("rint")(builder, builder.fmul(values, _constant(1 / math.log(2))))
    # ln 2 in two parts, the first so short that its multiples are exact.
    rest = fma(octave, _constant(-355 / 512), values)
    rest = fma(octave, _constant(355 / 512 - math.log(2)), rest)
    series = _constant(1 / math.factorial(7))
    for order in range(6, 0, -1):
        series = fma(series, rest, _constant(1 / math.factorial(order)))
    exponent = builder.add(builder.fptosi(octave, _INTS), _INTS([127] * LANES))
    power = builder.bitcast(builder.shl(exponent, _INTS([23] * LANES)), _FLOATS)
    return fma(builder.fmul(series, rest), power, builder.fsub(power, _constant(less)))


def _apply(builder: Any, name: str, *operands: Any) -> Any:
    if name in ("add", "sub", "mul", "div"):
        return getattr(builder, f"f{name}")(*operands, flags=_FUSE)
    if name == "neg":
        return builder.fneg(*operands)
    if name == "sqrt":
        return _unary("sqrt")(builder, *operands)
    if name in ("exp", "expm1"):
        return _exponential(builder, operands[0], less=float(name == "expm1"))
    return _each_lane(builder, lambda *lane: _call(builder, f"{name}f", _FLOAT, *lane), *operands)


def _similarity(builder: Any, formula: str, difference: Any) -> Any:
    distance = _unary("fabs")(builder, difference)
    return translate(formula, distance, _constant, lambda *term: _apply(builder, *term))


splat = _primitive(lanes, lambda builder, value: value)
load = _primitive(lanes, lambda b, data, index: b.load(_vector_at(b, data, index), align=4))
store = _primitive(types.none, lambda b, data, i, value: b.store(value, _vector_at(b, data, i), 4))
prefetch = _primitive(types.none, _prefetch)  # harmless past the end of an array
gather = _primitive(lanes, _gather)
keep = _primitive(lanes, _keep)  # zero the lanes whose bit of the mask is clear
clamp = _primitive(lanes, _clamp)
exceeds = _primitive(types.boolean, _exceeds)  # in any lane
total = _primitive(types.float32, _total)
sqrt = _primitive(lanes, _unary("sqrt"))
absolute = _primitive(lanes, _unary("fabs"))
copysign = _primitive(lanes, lambda b, x, y: _call(b, f"llvm.copysign.v{LANES}f32", _FLOATS, x, y))
expm1 = _primitive(lanes, lambda builder, values: _exponential(builder, values, less=1))
similarity = _primitive(lanes, _similarity)


def _overload_arithmetic(python_operator: Any, name: str) -> None:
    compute = _primitive(lanes, lambda builder, a, b: _apply(builder, name, a, b))

    @overload(python_operator)
    def choose(a, b):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
        if lanes in (a, b) and all(kind == lanes or kind in types.real_domain for kind in (a, b)):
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
