"""The one routine that runs every program, so that no model waits for a compiler.

A program is a vector of instructions, each ``[length, kind, *words]``. A place in memory takes two
words: the position in `arguments` of a base address, and an offset in bytes. Strides are in bytes.
`arguments` starts with a zero, the base of absolute addresses, and the address of the workspace.
"""

import sys
from enum import IntEnum, auto

from numba import types

from pgp.backend import lapack
from pgp.backend.elementwise import Operation, apply, maximum
from pgp.backend.pointers import Pointer, call_entry, floats_at, integers_at
from pgp.backend.routine import Routine, inlined, inner, inner_sum
from pgp.core.arrays import Array


class Kind(IntEnum):
    """What an instruction does. The first three loop over an elementwise operation."""

    ASSIGN = auto()
    ADD = auto()
    MAXIMISE = auto()
    CHECK = auto()
    LOAD = auto()
    GATHER = auto()
    SCATTER = auto()
    MULTIPLY = auto()
    CALL = auto()
    ADVISE = auto()


WRONG_SHAPE = 1
FAILED = 2
_BLOCK = 256
SCRATCH = 4 * _BLOCK  # the numbers at the head of the workspace that the interpreter keeps
_ON_LINUX = sys.platform == "linux"
_PAGE = 4096
_HUGE_PAGES = 14
_advise = types.ExternalFunction("madvise", types.int32(types.intp, types.intp, types.int32))


@inlined
def _place(words: Pointer, k: int, arguments: Pointer) -> int:
    return arguments[words[k]] + words[k + 1]


@inlined
def _row_offset(row: int, rank: int, lengths: Pointer, strides: Pointer) -> int:
    """Where a row starts, when rows are counted through `rank` axes."""
    offset = 0
    for axis in range(rank - 1, 0, -1):
        offset += row % lengths[axis] * strides[axis]
        row //= lengths[axis]
    return offset + row * strides[0] if rank else 0


@inner
def _copy(n: int, out: int, out_stride: int, source: int, stride: int) -> None:
    written = floats_at(out)
    read = floats_at(source)
    if out_stride == 8 and stride == 8:
        for i in range(n):
            written[i] = read[i]
    elif out_stride == 8 and stride == 0:
        value = read[0]
        for i in range(n):
            written[i] = value
    else:
        for i in range(n):
            floats_at(out + i * out_stride)[0] = floats_at(source + i * stride)[0]


@inlined
def _block(source: int, stride: int, start: int, n: int, spare: int) -> Pointer:
    """Entries from `start` on, copied to `spare` unless they are contiguous."""
    if stride == 8:
        return floats_at(source + 8 * start)
    if stride != 0 or start == 0:
        _copy(n, spare, 8, source + start * stride, stride)
    return floats_at(spare)


@inner_sum
def _accumulate(kind: int, n: int, out: int, stride: int, values: Pointer) -> None:
    written = floats_at(out)
    if kind == Kind.ADD and stride == 0:
        total = 0.0
        for i in range(n):
            total += values[i]
        written[0] += total
    elif kind == Kind.ADD and stride == 8:
        for i in range(n):
            written[i] += values[i]
    else:
        for i in range(n):
            entry = floats_at(out + i * stride)
            entry[0] = entry[0] + values[i] if kind == Kind.ADD else maximum(entry[0], values[i])


@inner_sum
def _dot(n: int, x: Pointer, y: Pointer, skip_zeros: bool) -> float:
    total = 0.0
    for i in range(n):
        product = x[i] * y[i]
        total += 0.0 if skip_zeros & (x[i] == 0) else product
    return total


@inner
def _add_multiple(n: int, out: Pointer, weight: float, values: Pointer) -> None:
    for i in range(n):
        out[i] += weight * values[i]


@inlined
def _loop(step: int, arguments: Pointer) -> None:
    """Run an elementwise operation row by row, in blocks that stay in the cache.

    The words are ``operation, n, rows, rank, *lengths`` and then, for the result and for three
    operands, ``place, stride along a row, *strides between rows``. An absent operand is all zeros.
    """
    words = integers_at(step)
    kind = words[1]
    operation = words[2]
    n = words[3]
    rank = words[5]
    lengths = integers_at(step + 48)
    out_at = 6 + rank
    x_at = out_at + 3 + rank
    y_at = x_at + 3 + rank
    z_at = y_at + 3 + rank
    out_stride = words[out_at + 2]
    x_stride = words[x_at + 2]
    y_stride = words[y_at + 2]
    spare = arguments[1]
    adds_products = kind == Kind.ADD and (
        operation == Operation.MULTIPLY or operation == Operation.CHAIN
    )
    for row in range(words[4]):
        out = _row_start(step, out_at, arguments, row, rank, lengths)
        x = _row_start(step, x_at, arguments, row, rank, lengths)
        y = _row_start(step, y_at, arguments, row, rank, lengths)
        if operation == Operation.COPY and kind == Kind.ASSIGN:
            _copy(n, out, out_stride, x, x_stride)
        elif adds_products and out_stride == 0 and x_stride == 8 and y_stride == 8:
            floats_at(out)[0] += _dot(n, floats_at(x), floats_at(y), operation == Operation.CHAIN)
        elif adds_products and out_stride == 8 and x_stride == 0 and y_stride == 8:
            if floats_at(x)[0] != 0 or operation == Operation.MULTIPLY:
                _add_multiple(n, floats_at(out), floats_at(x)[0], floats_at(y))
        else:
            z = _row_start(step, z_at, arguments, row, rank, lengths)
            is_direct = kind == Kind.ASSIGN and out_stride == 8
            for start in range(0, n, _BLOCK):
                size = min(_BLOCK, n - start)
                target = out + start * out_stride
                values = _block(x, x_stride, start, size, spare + 8 * _BLOCK)
                if operation != Operation.COPY:
                    second = _block(y, y_stride, start, size, spare + 16 * _BLOCK) if y else values
                    third = (
                        _block(z, words[z_at + 2], start, size, spare + 24 * _BLOCK)
                        if z
                        else values
                    )
                    results = floats_at(target if is_direct else spare)
                    apply(operation, size, results, values, second, third)
                    values = results
                if kind != Kind.ASSIGN:
                    _accumulate(kind, size, target, out_stride, values)
                elif not is_direct:
                    _copy(size, target, out_stride, spare, 8)


@inlined
def _scalar(words: Pointer, arguments: Pointer) -> None:
    """A `_loop` over one entry. Hyperparameters make many, so they are spared its set-up."""
    operation = words[2]
    out = floats_at(_place(words, 6, arguments))
    x = floats_at(_place(words, 9, arguments))
    y = floats_at(_place(words, 12, arguments)) if words[12] or words[13] else x
    if operation == Operation.COPY:
        value = x[0]
    elif operation == Operation.ADD:
        value = x[0] + y[0]
    elif operation == Operation.MULTIPLY or (operation == Operation.CHAIN and x[0] != 0):
        value = x[0] * y[0]
    else:
        spare = floats_at(arguments[1])
        apply(operation, 1, spare, x, y, floats_at(_place(words, 15, arguments)))
        value = spare[0]
    out[0] = value if words[1] == Kind.ASSIGN else out[0] + value


@inlined
def _row_start(step: int, k: int, arguments: Pointer, row: int, rank: int, lengths: Pointer) -> int:
    start = _place(integers_at(step), k, arguments)
    return (
        start + _row_offset(row, rank, lengths, integers_at(step + 8 * (k + 3))) if row else start
    )


@inlined
def _load(words: Pointer, table: int, out: int) -> None:
    """Copy an input, which `arguments` describes as ``address, *lengths, *strides``."""
    given = table + 8 * words[4]
    rank = words[5]
    lengths = integers_at(given + 8)
    strides = integers_at(given + 8 * (1 + rank))
    n = lengths[rank - 1] if rank else 1
    for row in range(words[6]):
        source = integers_at(given)[0] + _row_offset(row, max(rank - 1, 0), lengths, strides)
        _copy(n, out + 8 * n * row, 8, source, strides[rank - 1] if rank else 8)


@inlined
def _move(words: Pointer, arguments: Pointer) -> None:
    """``result, source, index, n``: gather through the index, or add through it."""
    out = floats_at(_place(words, 2, arguments))
    source = floats_at(_place(words, 4, arguments))
    index = integers_at(_place(words, 6, arguments))
    if words[1] == Kind.GATHER:
        for i in range(words[8]):
            out[i] = source[index[i]]
    else:
        for i in range(words[8]):
            out[index[i]] += source[i]


def interpret(program: int, table: int, status: Array) -> None:
    """Run the instructions at one address on the arguments at another, until one has length 0."""
    arguments = integers_at(table)
    status[0] = 0
    step = program
    while integers_at(step)[0]:
        words = integers_at(step)
        kind = words[1]
        if kind <= Kind.ADD and words[3] == 1 and words[5] == 0:
            _scalar(words, arguments)
        elif kind <= Kind.MAXIMISE:
            _loop(step, arguments)
        elif kind == Kind.CHECK:  # a position in `arguments`, and the words that must follow it
            for k in range(3, words[0]):
                if arguments[words[2] + k - 2] != words[k]:
                    status[0] = WRONG_SHAPE
                    return
        elif kind == Kind.LOAD:  # result, position, rank, rows
            _load(words, table, _place(words, 2, arguments))
        elif kind == Kind.GATHER or kind == Kind.SCATTER:
            _move(words, arguments)
        elif kind == Kind.MULTIPLY:  # the arguments of gemm
            out = floats_at(_place(words, 2, arguments))
            left = floats_at(_place(words, 4, arguments))
            right = floats_at(_place(words, 6, arguments))
            lapack.gemm(
                1.0, left, right, 1.0, out, words[8], words[9], words[10], words[11], words[12]
            )
        elif kind == Kind.CALL:  # an entry point, and a place for each word of its table
            for k in range((words[0] - 3) // 2):
                integers_at(arguments[1])[k] = _place(words, 3 + 2 * k, arguments)
            if call_entry(words[2], arguments[1]):
                status[0] = FAILED
                return
        elif _ON_LINUX:  # each call faults a large workspace in afresh, which huge pages hasten
            _advise(arguments[1] - arguments[1] % _PAGE, words[2], _HUGE_PAGES)
        step += 8 * words[0]


def _shapes(program: int, table: int) -> list[tuple[()]]:
    return [()]


INTERPRETER = Routine(interpret, "i0 i0", "i0", _shapes)
