"""A 16-lane vector type for Numba. LLVM maps it to one AVX-512, two AVX2 or four NEON registers.

Only `dot4` has code for particular processors. Nothing here checks bounds.
Numba's cache does not notice edits to this file: run `make clean-kernels` after one.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 16

_I8, _I16, _I32 = ir.IntType(8), ir.IntType(16), ir.IntType(32)


class Vector(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(name=f"Vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), LANES))


_FLOATS, _INTS = Vector(types.float32), Vector(types.int32)


def _call(builder: Any, name: str, returns: Any, *args: Any, **flags: Any) -> Any:
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(returns, [a.type for a in args]), name)
    return builder.call(function, args, **flags)


def _shuffle(builder: Any, a: Any, b: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(_I32, len(lanes)), list(lanes)))


def _splat(builder: Any, value: Any) -> Any:
    one = builder.insert_element(ir.Constant(ir.VectorType(value.type, LANES), None), value, _I32(0))
    return _shuffle(builder, one, one, [0] * LANES)


def _address(context: Any, builder: Any, signature: Any, args: Any, pointee: Any) -> Any:
    """Of element args[1] of the contiguous array args[0], counted as if it were flat."""
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.bitcast(builder.gep(data, [args[1]]), pointee.as_pointer())


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = context.get_value_type(signature.return_type)
        return builder.load(_address(context, builder, signature, args, vector), align=4)

    return Vector(array.dtype)(array, types.intp), build


@intrinsic
def load_floats(_: Any, array: Any, index: Any) -> Any:
    """From float32, or from bfloat16 viewed as int16."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector, words = context.get_value_type(_FLOATS), ir.VectorType(_I32, LANES)
        if array.dtype == types.float32:
            return builder.load(_address(context, builder, signature, args, vector), align=4)
        halves = builder.load(_address(context, builder, signature, args, ir.VectorType(_I16, LANES)), align=2)
        return builder.bitcast(builder.shl(builder.zext(halves, words), words([16] * LANES)), vector)

    return _FLOATS(array, types.intp), build


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _address(context, builder, signature, args, args[2].type), align=4)

    return types.void(array, types.intp, Vector(array.dtype)), build


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """A hint only: the index may lie outside the array."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, signature, args, _I8)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _I32(0), _I32(3), _I32(1))

    return types.void(array, types.intp), build


def _pure(signature: Any, build: Callable[..., Any]) -> Any:
    return signature, lambda context, builder, _, args: build(builder, *args)


@intrinsic
def floats(_: Any, value: Any) -> Any:
    """One float in every lane."""
    return _pure(_FLOATS(types.float32), _splat)


@intrinsic
def ints(_: Any, value: Any) -> Any:
    return _pure(_INTS(types.int32), _splat)


@intrinsic
def to_floats(_: Any, vector: Any) -> Any:
    return _pure(_FLOATS(_INTS), lambda builder, v: builder.sitofp(v, ir.VectorType(ir.FloatType(), LANES)))


@intrinsic
def bits_to_floats(_: Any, vector: Any) -> Any:
    return _pure(_FLOATS(_INTS), lambda builder, v: builder.bitcast(v, ir.VectorType(ir.FloatType(), LANES)))


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    return _pure(_FLOATS(a, b), lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


@intrinsic
def largest(_: Any, vector: Any) -> Any:
    def build(builder: Any, v: Any) -> Any:
        return _call(builder, "llvm.vector.reduce.fmax.v16f32", ir.FloatType(), v, fastmath=("nnan",))

    return _pure(types.float32(_FLOATS), build)


@intrinsic
def total(_: Any, vector: Any) -> Any:
    def build(builder: Any, v: Any) -> Any:
        zero = ir.FloatType()(0)
        return _call(builder, "llvm.vector.reduce.fadd.v16f32", zero.type, zero, v, fastmath=("reassoc", "nsz"))

    return _pure(types.float32(_FLOATS), build)


@intrinsic
def at_least(_: Any, a: Any, b: Any) -> Any:
    """An integer with bit i set where a[i] >= b[i]."""

    def build(builder: Any, a: Any, b: Any) -> Any:
        return builder.zext(builder.bitcast(builder.fcmp_ordered(">=", a, b), _I16), ir.IntType(64))

    return _pure(types.int64(_FLOATS, _FLOATS), build)


@intrinsic
def keep(_: Any, vector: Any, mask: Any) -> Any:
    """-inf in each lane whose bit of `mask` is clear."""

    def build(builder: Any, v: Any, mask: Any) -> Any:
        bits = ir.Constant(ir.VectorType(_I32, LANES), [1 << lane for lane in range(LANES)])
        kept = builder.icmp_unsigned("==", builder.and_(_splat(builder, mask), bits), bits)
        return builder.select(kept, v, _splat(builder, ir.FloatType()(float("-inf"))))

    return _pure(_FLOATS(_FLOATS, types.int32), build)


@intrinsic
def count_bits(_: Any, mask: Any) -> Any:
    return _pure(types.int64(types.int64), lambda builder, m: builder.ctpop(m))


@intrinsic
def lowest_bit(_: Any, mask: Any) -> Any:
    return _pure(types.int64(types.int64), lambda builder, m: builder.cttz(m, cgutils.true_bit))


def _define(operation: Any, on_floats: str, on_ints: str) -> None:
    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        if a == _INTS:
            return _pure(a(a, a), lambda builder, a, b: getattr(builder, on_ints)(a, b))
        return _pure(a(a, a), lambda builder, a, b: getattr(builder, on_floats)(a, b, flags=("contract",)))

    @overload(operation)
    def _(a, b):  # type: ignore[no-untyped-def]  # Numba wants the same signature as the lambda's
        return (lambda a, b: apply(a, b)) if isinstance(a, Vector) and a == b else None


_define(operator.add, "fadd", "add")
_define(operator.mul, "fmul", "mul")


def _dot4_vnni(builder: Any, total: Any, codes: Any, query: Any) -> Any:
    # LLVM 22 retyped these operands as bytes, and still upgrades this older form.
    return _call(builder, "llvm.x86.avx512.vpdpbusd.512", total.type, total, codes, query)


def _dot4_avx2(builder: Any, total: Any, codes: Any, query: Any) -> Any:
    shorts, halves = ir.VectorType(_I16, 16), []
    for lanes in (range(8), range(8, 16)):
        a, b = (builder.bitcast(_shuffle(builder, v, v, lanes), ir.VectorType(_I8, 32)) for v in (codes, query))
        pairs = _call(builder, "llvm.x86.avx2.pmadd.ub.sw", shorts, a, b)
        halves.append(_call(builder, "llvm.x86.avx2.pmadd.wd", ir.VectorType(_I32, 8), pairs, shorts([1] * 16)))
    return builder.add(total, _shuffle(builder, halves[0], halves[1], range(LANES)))


def _dot4_portable(builder: Any, total: Any, codes: Any, query: Any) -> Any:
    shorts = ir.VectorType(_I16, 2 * LANES)
    codes, query, eight = builder.bitcast(codes, shorts), builder.bitcast(query, shorts), shorts([8] * 2 * LANES)
    even = builder.mul(builder.and_(codes, shorts([255] * 2 * LANES)), builder.ashr(builder.shl(query, eight), eight))
    pairs = builder.add(even, builder.mul(builder.lshr(codes, eight), builder.ashr(query, eight)))
    a, b = (builder.sext(_shuffle(builder, pairs, pairs, range(i, 2 * LANES, 2)), total.type) for i in (0, 1))
    return builder.add(total, builder.add(a, b))


@intrinsic
def dot4(_: Any, total: Any, codes: Any, query: Any) -> Any:
    """Adds to each lane the dot product of its four unsigned bytes of `codes` with the four signed ones of `query`.

    Query bytes must lie in [-63, 63], so that a pair of products fits 16 bits and every processor agrees.
    """

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        features = context.codegen().magic_tuple()[2].split(",")
        lower = _dot4_vnni if "+avx512vnni" in features else _dot4_avx2 if "+avx2" in features else _dot4_portable
        return lower(builder, args[0], args[1], _splat(builder, args[2]))

    return _INTS(_INTS, _INTS, types.int32), build
