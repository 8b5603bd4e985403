"""Cholesky factors of small matrices Σ, one in each lane, as packed lower triangles of slots."""

from pgp.backend.lanes import LANES, load, sqrt, store, where_above, zeros
from pgp.backend.pointers import Pointer, at
from pgp.backend.routine import inlined, inner


@inlined
def packed(row: int) -> int:
    """Where a row of a packed triangle starts, which is also the size of the rows before it."""
    return row * (row + 1) // 2


@inlined
def past(pointer: Pointer, slots: int) -> Pointer:
    """The place so many slots further on."""
    return at(pointer, slots * LANES)


@inner
def factorise(lower: Pointer, width: int) -> None:
    """Overwrite Σ with its Cholesky factor, which holds reciprocals on its diagonal.

    The last pivot, the conditional variance, is left as it is. A zero pivot drops its variable.
    """
    for i in range(width):
        row = past(lower, packed(i))
        pivot = load(row, i)
        for j in range(0, i, 2):
            # Two columns at a time share their loads of this row.
            first = past(lower, packed(j))
            second = past(first, j + 1)
            left = load(row, j)
            right = load(row, j + 1)
            for k in range(j):
                entry = load(row, k)
                left -= entry * load(first, k)
                right -= entry * load(second, k)
            left *= load(first, j)
            store(row, j, left)
            pivot -= left * left
            if j + 1 < i:
                right = (right - left * load(second, j)) * load(second, j + 1)
                store(row, j + 1, right)
                pivot -= right * right
        if i < width - 1:
            root = sqrt(pivot)
            pivot = where_above(root, 0.0, 1.0 / root, root)
        store(row, i, pivot)


@inner
def back_substitute(lower: Pointer, vector: Pointer, length: int) -> None:
    """Replace v by L⁻ᵀv."""
    for i in range(length - 1, -1, -1):
        row = past(lower, packed(i))
        solved = load(vector, i) * load(row, i)
        store(vector, i, solved)
        for j in range(i):
            store(vector, j, load(vector, j) - solved * load(row, j))


@inner
def solve(lower: Pointer, vector: Pointer, length: int) -> None:
    """Replace v by Σ⁻¹v, for the first rows and columns of Σ."""
    for i in range(length):
        row = past(lower, packed(i))
        total = load(vector, i)
        for j in range(i):
            total -= load(row, j) * load(vector, j)
        store(vector, i, total * load(row, i))
    back_substitute(lower, vector, length)


@inner
def invert(lower: Pointer, length: int, column: Pointer) -> None:
    """Overwrite the factor's first rows with those of Σ⁻¹, by Takahashi's recurrence."""
    for j in range(length - 1, -1, -1):
        pivot = load(lower, packed(j) + j)
        for i in range(j + 1, length):
            store(column, i, load(lower, packed(i) + j) * pivot)
        diagonal = pivot * pivot
        for i in range(j + 1, length):
            entry = zeros()
            for k in range(j + 1, length):
                entry -= load(lower, packed(max(i, k)) + min(i, k)) * load(column, k)
            store(lower, packed(i) + j, entry)
            diagonal -= entry * load(column, i)
        store(lower, packed(j) + j, diagonal)
