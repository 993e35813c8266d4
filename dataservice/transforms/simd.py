"""Vector operations for the Numba kernels, in portable LLVM IR.

LLVM splits each vector to fit the CPU, and all arithmetic is on integers, so every CPU gives the same bytes. Memory
is named by a flat array and an index. Nothing here checks bounds.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 64
"""The bytes in a vector."""
BLOCK = 16
"""The columns that `transpose` takes, and the pixels that a `mover` moves at once."""
WORD = 8
"""The bytes that `copy_word` copies."""
NARROW_TAPS = 32
"""The most taps that `blend` sums in 16 bits, which is good to a quarter of a grey level. More take 32 bits."""
NARROW_BITS, WIDE_BITS = 14, 22
"""The binary places in the weights of those two cases. A narrow weight is written twice, to fill 32 bits."""

_CACHE_LINE = 64
_UNROLLED_TAPS = range(2, 7)
_INT = ir.IntType(32)


class _Code:
    """An IR builder, with shorthands for vectors."""

    def __init__(self, builder: Any) -> None:
        self.b = builder

    def at(self, pointer: Any, index: Any, times: int = 1) -> Any:
        return self.b.gep(pointer, [self.b.mul(index, index.type(times))])

    def load(self, pointer: Any, count: int, bits: int = 8) -> Any:
        return self.b.load(self.b.bitcast(pointer, ir.VectorType(ir.IntType(bits), count).as_pointer()), align=1)

    def store(self, vector: Any, pointer: Any) -> None:
        self.b.store(vector, self.b.bitcast(pointer, vector.type.as_pointer()), align=1)

    def shuffle(self, first: Any, second: Any, picks: Iterable[int]) -> Any:
        picks = list(picks)
        return self.b.shuffle_vector(first, second, ir.VectorType(_INT, len(picks))(picks))

    def join(self, first: Any, second: Any) -> Any:
        return self.shuffle(first, second, range(2 * first.type.count))

    @contextlib.contextmanager
    def cover(self, length: Any, size: int) -> Iterator[Any]:
        """Loop over the starts of pieces of `size` that cover `length`. The last overlaps the one before it."""
        b, last = self.b, self.b.sub(length, length.type(size))
        with cgutils.for_range_slice(b, length.type(0), length, length.type(size)) as (start, _):
            yield b.select(b.icmp_signed("<", start, last), start, last)

    def clamp(self, vector: Any, high: int) -> Any:
        for comparison, bound in (("<", _all(vector.type, 0)), (">", _all(vector.type, high))):
            vector = self.b.select(self.b.icmp_signed(comparison, vector, bound), bound, vector)
        return vector


def _lanes(bits: int) -> Any:
    return ir.VectorType(ir.IntType(bits), LANES * 8 // bits)


def _all(kind: Any, value: int) -> Any:
    return kind([value] * kind.count)


def _operation(emit: Callable[..., None]) -> Any:
    """Make a function for kernels from one that emits its code. Arrays arrive as pointers, and numbers as int64."""

    def generate(context: Any, builder: Any, signature: Any, packed: Any) -> None:
        values = [
            context.make_array(kind)(context, builder, value).data
            if isinstance(kind, types.Array)
            else context.cast(builder, value, kind, types.int64)
            for kind, value in zip(signature.args[0], cgutils.unpack_tuple(builder, packed[0]), strict=True)
        ]
        emit(_Code(builder), *values)

    def declare(_: Any, *kinds: Any) -> Any:
        return types.void(types.StarArgTuple.from_types([types.unliteral(kind) for kind in kinds])), generate

    return intrinsic(declare)


@_operation
def prefetch(code: _Code, array: Any, start: Any, length: Any) -> None:
    """Start to load `length` bytes into the second-level cache. They may lie outside the array, harmlessly."""
    kind = ir.FunctionType(ir.VoidType(), [array.type, _INT, _INT, _INT])
    function = cgutils.get_or_insert_function(code.b.module, kind, "llvm.prefetch.p0")
    stop = code.b.add(code.b.add(start, length), start.type(_CACHE_LINE - 1))
    with cgutils.for_range_slice(code.b, start, stop, start.type(_CACHE_LINE)) as (index, _):
        code.b.call(function, [code.at(array, index), _INT(0), _INT(2), _INT(1)])


@_operation
def copy_word(code: _Code, source: Any, start: Any, out: Any, to: Any) -> None:
    code.store(code.load(code.at(source, start), WORD), code.at(out, to))


@_operation
def copy_bytes(code: _Code, source: Any, start: Any, count: Any, out: Any, to: Any) -> None:
    cgutils.raw_memcpy(code.b, code.at(out, to), code.at(source, start), count, 1)


@_operation
def transpose(code: _Code, source: Any, start: Any, pitch: Any, out: Any, to: Any, out_pitch: Any) -> None:
    """Turn LANES rows of BLOCK bytes into BLOCK rows of LANES bytes. A pitch is the distance between rows."""
    source, out = code.at(source, start), code.at(out, to)
    rows = []
    for row in range(BLOCK):  # Each quarter of the vectors holds a square of its own.
        a, b, c, d = (code.load(code.at(source, pitch, index), BLOCK) for index in range(row, LANES, BLOCK))
        rows.append(code.join(code.join(a, b), code.join(c, d)))
    half = BLOCK // 2
    low = [lane // BLOCK * BLOCK + lane % BLOCK // 2 + lane % 2 * LANES for lane in range(LANES)]
    for _ in range(4):  # Four perfect shuffles transpose a square of 2⁴.
        rows = [
            code.shuffle(rows[row], rows[row + half], (lane + side for lane in low))
            for row in range(half)
            for side in (0, half)
        ]
    for index, row in enumerate(rows):
        code.store(row, code.at(out, out_pitch, index))


def _narrow_products(code: _Code, pixels: Any, weight: Any) -> list[Any]:
    """Multiply the even and the odd bytes, less 128, by a weight, keeping 6 binary places in 16 bits.

    LLVM turns each widening, product and narrowing into one instruction.
    """
    b, kind = code.b, _lanes(16)
    double = ir.VectorType(_INT, kind.count)
    centred = b.xor(pixels, _all(kind, 0x8080))
    parts = b.shl(centred, _all(kind, 8)), b.and_(centred, _all(kind, 0xFF00))
    products = (b.mul(b.sext(part, double), b.sext(weight, double)) for part in parts)
    return [b.trunc(b.lshr(product, _all(double, 16)), kind) for product in products]


def _wide_products(code: _Code, pixels: Any, weight: Any) -> list[Any]:
    """Multiply each of the four bytes of a lane by a weight, exactly."""
    b, kind = code.b, _lanes(32)
    return [b.mul(b.and_(b.lshr(pixels, _all(kind, shift)), _all(kind, 0xFF)), weight) for shift in (0, 8, 16, 24)]


def _pack(code: _Code, sums: list[Any], places: int) -> Any:
    """Turn sums with `places` binary places back into the bytes of one vector."""
    b, kind = code.b, sums[0].type
    levels = [b.lshr(code.clamp(total, (256 << places) - 1), _all(kind, places)) for total in sums]
    return functools.reduce(b.or_, (b.shl(level, _all(kind, 8 * index)) for index, level in enumerate(levels)))


@_operation
def blend(code: _Code, source: Any, start: Any, pitch: Any, length: Any, *rest: Any) -> None:
    """Write the weighted sum of `taps` rows, each of `length` bytes, which is at least LANES.

    The arguments are source, start, pitch, length; table, entry, stride, taps; out, to, spacing. `table[entry]` starts
    the sum, and the weights follow it, `stride` apart. The vector from byte i goes to `out[to + i * spacing]`.
    """
    (table, entry, stride, taps, out, to, spacing), b = rest, code.b
    source, table, out, number = code.at(source, start), code.at(table, entry), code.at(out, to), taps.type

    def emit(bits: int, places: int, multiply: Callable[..., list[Any]], unrolled: int = 0) -> None:
        def spread(tap: Any) -> Any:
            value = code.load(code.at(table, b.mul(b.add(tap, number(1)), stride)), 1, 32)
            return b.bitcast(code.shuffle(value, value, [0] * (LANES // 4)), _lanes(bits))

        initial = spread(number(-1))
        with code.cover(length, LANES) as column:
            sums = [cgutils.alloca_once_value(b, initial) for _ in range(bits // 8)]

            def add(tap: Any) -> None:
                # Loaded outside the loop, a weight would be widened there, and narrowed again for each product.
                weight = spread(tap)
                pixels = code.load(code.at(source, b.add(column, b.mul(tap, pitch))), LANES * 8 // bits, bits)
                for total, product in zip(sums, multiply(code, pixels, weight), strict=True):
                    b.store(b.add(b.load(total), product), total)

            for tap in range(unrolled):
                add(number(tap))
            if not unrolled:
                with cgutils.for_range(b, taps) as loop:
                    add(loop.index)
            code.store(_pack(code, [b.load(total) for total in sums], places), code.at(out, b.mul(column, spacing)))

    done = b.append_basic_block()
    for unrolled in _UNROLLED_TAPS:
        with b.if_then(b.icmp_signed("==", taps, number(unrolled))):
            emit(16, NARROW_BITS - 8, _narrow_products, unrolled)
            b.branch(done)
    with b.if_else(b.icmp_signed("<=", taps, number(NARROW_TAPS))) as (narrow, wide):
        with narrow:
            emit(16, NARROW_BITS - 8, _narrow_products)
        with wide:
            emit(32, WIDE_BITS, _wide_products)
    b.branch(done)
    b.position_at_end(done)


def mover(*ways: tuple[int, bool, bool]) -> Any:
    """Make an operation that copies a row of at least BLOCK pixels, in the way whose number it is given.

    A way is the number of channels, whether to mirror the row, and whether to split it into planes `plane` apart.
    """

    def move(code: _Code, way: Any, source: Any, start: Any, count: Any, out: Any, to: Any, plane: Any) -> None:
        b, source, out = code.b, code.at(source, start), code.at(out, to)
        last = b.sub(count, count.type(BLOCK))
        for number, (channels, mirrored, planar) in enumerate(ways):
            order = range(BLOCK)[::-1] if mirrored else range(BLOCK)
            picks = [pixel * channels + channel for pixel in order for channel in range(channels)]
            with b.if_then(b.icmp_signed("==", way, way.type(number))), code.cover(count, BLOCK) as x:
                pixels = code.load(code.at(source, b.sub(last, x) if mirrored else x, channels), BLOCK * channels)
                if planar:
                    for channel in range(channels):
                        part = code.shuffle(pixels, pixels, picks[channel::channels])
                        code.store(part, code.at(code.at(out, x), plane, channel))
                else:
                    code.store(code.shuffle(pixels, pixels, picks), code.at(out, x, channels))

    return _operation(move)
