"""Vector operations for the Numba kernels, in portable LLVM IR.

LLVM splits each vector to fit the CPU, and all arithmetic is on integers, so every CPU gives the same bytes. Memory
is named by a flat array and an index. Nothing here checks bounds.
"""

from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 64
"""The bytes in a vector."""
BLOCK = 16
"""The columns that `transpose` takes, and the pixels that a `mover` moves."""
NARROW_BITS, WIDE_BITS = 14, 22
"""The binary places in the weights of `blend_narrow` and `blend_wide`."""

_BYTE, _INT = ir.IntType(8), ir.IntType(32)


class _Code:
    """An IR builder, with shorthands for vectors."""

    def __init__(self, builder: Any) -> None:
        self.b = builder

    def at(self, pointer: Any, index: Any, times: int = 1) -> Any:
        index = ir.IntType(64)(index) if isinstance(index, int) else index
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

    def cast(self, vector: Any, bits: int) -> Any:
        return self.b.bitcast(vector, _lanes(bits))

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
def prefetch(code: _Code, array: Any, index: Any) -> None:
    """Start to load a cache line into the second-level cache. An index outside the array is harmless."""
    kind = ir.FunctionType(ir.VoidType(), [array.type, _INT, _INT, _INT])
    function = cgutils.get_or_insert_function(code.b.module, kind, "llvm.prefetch.p0")
    code.b.call(function, [code.at(array, index), _INT(0), _INT(2), _INT(1)])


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
    """Multiply the even and the odd bytes, less 128, by a weight, keeping 6 binary places in 16 bits."""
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


def _blender(bits: int, places: int, products: Callable[[_Code, Any, Any], list[Any]]) -> Any:
    def blend(code: _Code, source: Any, start: Any, pitch: Any, table: Any, entry: Any, *rest: Any) -> None:
        """Write to `out[to]` the weighted sum of `taps` vectors that lie `pitch` apart.

        `table[entry]` starts the sum. The weights follow it, `stride` apart. Each fills 32 bits, by repeating if need be.
        """
        (stride, taps, out, to), b = rest, code.b
        source, table = code.at(source, start), code.at(table, entry)

        def spread(pointer: Any) -> Any:
            value = code.load(pointer, 1, 32)
            return code.cast(code.shuffle(value, value, [0] * (LANES // 4)), bits)

        sums = [cgutils.alloca_once_value(b, spread(table)) for _ in range(bits // 8)]
        with cgutils.for_range(b, taps) as loop:
            pixels = code.load(code.at(source, b.mul(loop.index, pitch)), LANES * 8 // bits, bits)
            weight = spread(code.at(table, b.mul(b.add(loop.index, taps.type(1)), stride)))
            for total, product in zip(sums, products(code, pixels, weight), strict=True):
                b.store(b.add(b.load(total), product), total)
        kind = _lanes(bits)
        result = _all(kind, 0)
        for index, total in enumerate(sums):
            level = b.lshr(code.clamp(b.load(total), (256 << places) - 1), _all(kind, places))
            result = b.or_(result, b.shl(level, _all(kind, 8 * index)))
        code.store(result, code.at(out, to))

    return _operation(blend)


blend_narrow = _blender(16, NARROW_BITS - 8, _narrow_products)
blend_wide = _blender(32, WIDE_BITS, _wide_products)


def mover(channels: int, mirrored: bool, planar: bool) -> Any:
    """Make an operation that copies BLOCK pixels: in reverse if `mirrored`, and to separate planes if `planar`."""
    order = range(BLOCK)[::-1] if mirrored else range(BLOCK)

    def move(code: _Code, source: Any, start: Any, out: Any, to: Any, plane: Any) -> None:
        pixels, out = code.load(code.at(source, start), BLOCK * channels), code.at(out, to)
        if planar:
            for channel in range(channels):
                picks = (pixel * channels + channel for pixel in order)
                code.store(code.shuffle(pixels, pixels, picks), code.at(out, plane, channel))
        else:
            picks = (pixel * channels + channel for pixel in order for channel in range(channels))
            code.store(code.shuffle(pixels, pixels, picks), out)

    return _operation(move)
