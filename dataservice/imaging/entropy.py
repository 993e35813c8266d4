"""Cuts a rectangle of blocks out of a sequential JPEG's Huffman-coded data, without decoding them.

Codes can only be read from the start. But passing over them needs no coefficient to be computed or stored, and one
table look-up passes several, so it takes about a third of the time that libjpeg needs to reach the same place.
"""

import contextlib
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types, uint64
from numba.extending import intrinsic

from dataservice_client.wire import Array, Bytes

DC_TABLE = bytes((0, 0, 0, 15, *[0] * 12, *range(15)))
"""The Huffman table of the DC differences that `cut` writes: the code of each size is that size, in four bits."""

_PEEK = 11  # Bits that a look-up sees. More would take longer to tabulate than they save.
_BLOCK_BYTES = 320  # More than any block's codes can take, with what is read ahead.
# An entry has the bits to pass in its first byte, the coefficients passed in its second, and the length of the bare
# code in its third. The end of a block counts as one coefficient and a high bit, and so ends the loop over them.
_END_OF_BLOCK, _UNKNOWN = 129, 127

_inner = numba.njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)


def _word(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    start = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(start, [arguments[1]]), ir.IntType(64).as_pointer())


@intrinsic  # type: ignore[untyped-decorator]
def _load(_: Any, data: Any, at: Any) -> Any:
    """Read eight bytes at any offset, the first as the highest."""

    def generate(context: Any, builder: Any, *call: Any) -> Any:
        return builder.bswap(builder.load(_word(context, builder, *call), align=1))

    return types.uint64(data, types.uint64), generate


@intrinsic  # type: ignore[untyped-decorator]
def _store(_: Any, data: Any, at: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(builder.bswap(arguments[2]), _word(context, builder, signature, arguments), align=1)

    return types.void(data, types.uint64, types.uint64), generate


@_inner  # type: ignore[untyped-decorator]
def _entry(symbol: int, length: int) -> int:
    passed = (symbol >> 4) + 1 if symbol & 15 or symbol == 0xF0 else _END_OF_BLOCK
    return length + (symbol & 15) | passed << 8 | length << 16


@_inner  # type: ignore[untyped-decorator]
def _search(file: Bytes, table: int, bits: Any) -> Any:
    """Return the entry of a code too long for a look-up, or 0 if there is no such code."""
    first, symbols = 0, table + 16
    for length in range(1, 17):
        count, rank = file[table + length - 1], np.int64(bits >> (64 - length)) - first
        if rank < count:
            return uint64(_entry(file[symbols + rank], length))
        first, symbols = (first + count) << 1, symbols + count
    return uint64(0)


@_inner  # type: ignore[untyped-decorator]
def _tabulate(file: Bytes, table: int, one: Array) -> None:
    code, symbol = 0, table + 16
    for length in range(1, _PEEK + 1):
        for _ in range(file[table + length - 1]):
            one[code << (_PEEK - length) : (code + 1) << (_PEEK - length)] = _entry(file[symbol], length)
            code, symbol = code + 1, symbol + 1
        code <<= 1


@_inner  # type: ignore[untyped-decorator]
def _combine(one: Array, several: Array) -> None:
    """Make entries that pass every code that lies within the bits seen."""
    for seen in range(1 << _PEEK):
        used = passed = 0
        while used < _PEEK and passed < 48:
            entry = one[(seen << used) & ((1 << _PEEK) - 1)]
            if not entry or used + (entry >> 16) > _PEEK:
                break
            used, passed = used + (entry & 255), passed + (entry >> 8 & 255)
        several[seen] = used | (passed if used else _UNKNOWN) << 8


@_inner  # type: ignore[untyped-decorator]
def _unstuff(file: Bytes, start: int, data: Bytes) -> int:
    """Copy a scan without the zero that follows each 0xFF, and return its size. Restart markers stay."""
    at, size, ones = start, 0, uint64(0x0101010101010101)
    while at + 1 < len(file):
        if at + 8 <= len(file):
            word = _load(file, at)
            if not (~word - ones) & word & (ones << 7):  # No byte is 0xFF.
                _store(data, size, word)
                at, size = at + 8, size + 8
                continue
        while file[at] != 0xFF and at + 2 < len(file):
            data[size] = file[at]
            at, size = at + 1, size + 1
        if file[at + 1] and file[at + 1] & 0xF8 != 0xD0:
            break
        data[size] = 0xFF
        at, size = at + (1 if file[at + 1] else 2), size + 1
    data[size : size + _BLOCK_BYTES] = 0
    return size


@_inner  # type: ignore[untyped-decorator]
def _refill(data: Bytes, bits: Any, count: Any, at: Any) -> tuple[Any, Any, Any]:
    """Top up to at least 56 the `count` bits that lie at the top of `bits`."""
    return bits | _load(data, at) >> count, count | uint64(56), at + ((uint64(63) - count) >> 3)


@_inner  # type: ignore[untyped-decorator]
def _write(out: Bytes, pending: Any, position: Any, bits: Any, count: Any) -> tuple[Any, Any]:
    """Append the top `count` of `bits`. `pending` ends with the bits before `position`."""
    pending = pending << count | bits >> 1 >> (uint64(63) - count)
    _store(out, position >> 3, pending << 1 << (uint64(63) - (position & uint64(7)) - count))
    return pending, position + count


@_inner  # type: ignore[untyped-decorator]
def _difference(value: int) -> tuple[Any, Any]:
    """Return a DC difference's bits, at the top of a word, and their count."""
    size = 0
    for shift in (8, 4, 2, 1):
        size += shift * (abs(value) >> (size + shift) > 0)
    size += value != 0
    return uint64(size << size | (value - (value < 0)) & ((1 << size) - 1)) << (60 - size), uint64(4 + size)


def cut(
    file: Bytes, start: int, tables: Array, blocks: Array, columns: int, restart: int, window: Any, out: Bytes
) -> int:
    """Write the units (MCUs) within `window` to `out` as a scan of their own, and return its size.

    The scan at `start` has rows of `columns` units, and a restart marker after every `restart` units unless that is 0.
    `tables` says where in `file` its Huffman tables lie, and `blocks` has the component, the DC table and the AC table
    of each block in a unit. The result is not byte-stuffed. Returns -1 at anything irregular.
    """
    top, left, bottom, right = window
    one, several = np.zeros((len(tables), 1 << _PEEK), np.uint32), np.empty((len(tables), 1 << _PEEK), np.uint16)
    for number in range(len(tables)):
        _tabulate(file, tables[number], one[number])
        if (blocks[:, 2] == number).any():
            _combine(one[number], several[number])
    data = np.empty(len(file) - start + _BLOCK_BYTES, np.uint8)
    size = _unstuff(file, start, data)
    bits, count, at = _refill(data, uint64(0), uint64(0), uint64(0))
    pending = position = uint64(0)
    # A DC coefficient is coded as the difference from the block before, which in the cut may be another block.
    current, written = np.zeros(4, np.int64), np.zeros(4, np.int64)
    until_restart = restart
    for row in range(bottom):
        for column in range(columns if row < bottom - 1 else right):
            if restart and not until_restart:
                padding = count & uint64(7)
                if bits << padding >> 51 != 0xFFD0 >> 3:
                    return -1
                bits, count, at = _refill(data, bits << padding << 16, count - padding - uint64(16), at)
                current[:], until_restart = 0, restart
            until_restart -= 1
            wanted = row >= top and left <= column < right
            for block in range(len(blocks)):
                component, dc, ac = uint64(blocks[block, 0]), uint64(blocks[block, 1]), uint64(blocks[block, 2])
                entry = uint64(one[dc, bits >> (64 - _PEEK)]) or _search(file, tables[dc], bits)
                if not entry or np.int64(at) > size + 8 or np.int64(position >> 3) + _BLOCK_BYTES > len(out):
                    return -1
                used, code = entry & uint64(63), entry >> 16
                value, span = np.int64(bits << code >> 1 >> (uint64(63) - used + code)), 1 << np.int64(used - code)
                current[component] += value if 2 * value >= span else value - span + 1
                bits, count, at = _refill(data, bits << used, count - used, at)
                if wanted:
                    if abs(current[component] - written[component]) >= 1 << 14:
                        return -1
                    pending, position = _write(
                        out, pending, position, *_difference(current[component] - written[component])
                    )
                    written[component] = current[component]
                passed = uint64(1)
                while passed < uint64(64):
                    # Looking up before the refill keeps the refill out of the chain of dependent steps.
                    seen = bits >> (64 - _PEEK)
                    entry = uint64(several[ac, seen])
                    bits, count, at = _refill(data, bits, count, at)
                    if passed + (entry >> 8 & uint64(127)) > uint64(64):
                        entry = (uint64(one[ac, seen]) or _search(file, tables[ac], bits)) & uint64(0xFFFF)
                        if not entry:
                            return -1
                    used = entry & uint64(63)
                    if wanted:
                        pending, position = _write(out, pending, position, bits, used)
                    bits, count, passed = bits << used, count - used, passed + (entry >> 8)
                bits, count, at = _refill(data, bits, count, at)
    _write(out, pending, position, ~uint64(0), uint64(7))
    return int(np.int64(position) + 7 >> 3)


cut = numba.njit(cut, error_model="numpy", nogil=True)
with contextlib.suppress(RuntimeError):  # No directory can hold the cache.
    cut.enable_caching()  # type: ignore[attr-defined]
