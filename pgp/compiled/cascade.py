"""The exact state-space form of Matérn and Brownian kernels, and prior draws from it.

A Matérn process of order p is a cascade of p equal first-order filters, z_a′ = z_(a+1) − z_a in
units of 1 / rate, with white noise entering the last; z_0 has unit variance and F = sd · z_0.
In this basis the transition and the process noise are sums of positive terms, so they stay
accurate however small the step. Order 0 is Brownian motion, whose "rate" is its origin.

Rows are sorted by group and time, and group g owns the rows from `starts[g]` to `starts[g + 1]`.
`rates` and `sds` are (groups, terms). The length of `state` is the size of the state.
"""

import math

import numpy as np

from pgp.compiled.blocks import fill
from pgp.compiled.routine import Routine, inlined
from pgp.core.arrays import Array

type State = tuple[int, ...]

FORGOTTEN = 60.0  # after a step this long, the state has no memory of its past
INTENSITY = (0.0, 2.0, 4.0, 16 / 3)  # of the white noise, by order
_SHORT = 0.15  # below this step the closed-form moments cancel, and their series are used
_SERIES = tuple(
    tuple(2.0**j * math.factorial(k) / math.factorial(k + 1 + j) for j in range(12, -1, -1))
    for k in (0, 2, 4)
)


@inlined
def transition(orders: Array, rates: Array, gap: float, a: Array, state: State) -> None:
    """Write the transition matrix for a step of `gap`, which is inf at a group's first row."""
    d, at = len(state), 0
    for t in range(len(orders)):
        p, x = orders[t], min(gap * rates[t], FORGOTTEN)
        if p == 0:
            a[at] = 0.0 if gap == math.inf else 1.0
        else:
            a[at] = decay = 0.0 if x == FORGOTTEN else math.exp(-x)
            if p > 1:
                a[at + 1], a[at + d + 1] = x * decay, decay
            if p > 2:
                a[at + 2] = 0.5 * x * x * decay
                a[at + d + 2], a[at + 2 * d + 2] = x * decay, decay
        at += max(p, 1) * (d + 1)


@inlined
def _moments(x: float, decay: float, order: int) -> tuple[float, float, float, float, float]:
    """∫₀ˣ tᵏ exp(−2t) dt for k up to 2 order − 2, given decay = exp(−2x)."""
    e1 = decay * x
    e2 = e1 * x
    e3 = e2 * x
    e4 = e3 * x
    if x >= _SHORT:
        m0 = 0.5 * (1 - decay)
        m1 = 0.5 * (m0 - e1)
        m2 = m1 - 0.5 * e2
        m3 = 1.5 * m2 - 0.5 * e3
        return m0, m1, m2, m3, 2 * m3 - 0.5 * e4
    series = 0.0
    for coefficient in _SERIES[0] if order == 1 else _SERIES[1] if order == 2 else _SERIES[2]:
        series = series * x + coefficient
    m4 = e4 * x * series
    m3 = 0.5 * m4 + 0.25 * e4
    m2 = e3 * series if order == 2 else (2 * m3 + e3) * (1 / 3)
    m1 = m2 + 0.5 * e2
    return e1 * series if order == 1 else 2 * m1 + e1, m1, m2, m3, m4


@inlined
def process_noise(
    orders: Array, rates: Array, time: float, gap: float, a: Array, q: Array, state: State
) -> None:
    """Write the lower triangle of the covariance that the step with transition `a` adds."""
    d, at = len(state), 0
    for t in range(len(orders)):
        p = orders[t]
        if p == 0:
            q[at] = time - rates[t] if gap == math.inf else gap
        else:
            m0, m1, m2, m3, m4 = _moments(min(gap * rates[t], FORGOTTEN), a[at] ** 2, p)
            c, last = INTENSITY[p], at + (p - 1) * (d + 1)
            q[last] = c * m0
            if p > 1:
                q[last - 1], q[last - d - 1] = c * m1, c * m2
            if p > 2:
                q[last - 2], q[at + d], q[at] = 0.5 * c * m2, 0.5 * c * m3, 0.25 * c * m4
        at += max(p, 1) * (d + 1)


def simulate_states(
    rates: Array, times: Array, starts: Array, orders: Array, white: Array, state: State
) -> tuple[Array]:
    """Prior draws of the state, (rows, state, draws), from standard normals of that shape."""
    _, d, m = white.shape
    states, a, q = np.empty(white.shape), np.empty(d * d), np.empty(d * d)
    fill(a, 0.0)
    fill(q, 0.0)
    for g in range(len(starts) - 1):
        for row in range(starts[g], starts[g + 1]):
            gap = times[row] - times[row - 1] if row > starts[g] else math.inf
            transition(orders, rates[g], gap, a, state)
            process_noise(orders, rates[g], times[row], gap, a, q, state)
            for i in range(d):
                for j in range(i + 1):  # Cholesky in place, allowing a step of zero
                    entry = q[i * d + j]
                    for k in range(j):
                        entry -= q[i * d + k] * q[j * d + k]
                    pivot = math.sqrt(max(entry, 0.0)) if i == j else q[j * d + j]
                    q[i * d + j] = entry / pivot if pivot > 0 else 0.0
                for c in range(m):
                    entry = 0.0
                    for k in range(i + 1):
                        entry += q[i * d + k] * white[row, k, c]
                    for k in range(i, d if row > starts[g] else i):
                        entry += a[i * d + k] * states[row - 1, k, c]
                    states[row, i, c] = entry
    return (states,)


def simulator_for(size: int) -> Routine:
    """`simulate_states` for a state of this size."""
    return Routine(simulate_states, "f2 f1 i1 i1 f3", "f3", size)
