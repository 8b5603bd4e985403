"""How each kernel's state moves from one row to the next, and how F is read from it.

A state z obeys z′ = Dz + white noise, in units of 1 / rate. Its first entry has unit variance, and
F = sd · z₀. The states of a sum's terms stand one after another.

- A Matérn process of order p is a cascade of p equal filters, z_a′ = z_(a+1) − z_a. In this basis
  the transition and the process noise are sums of positive terms, accurate however small the step.
- An oscillator with damping γ has z₀′ = z₁ and z₁′ = −z₀ − 2γz₁.
- Brownian motion has its origin in the place of a rate.

So D is tridiagonal, and a transition matrix has one diagonal below the main one. A term's `model`
is its Matérn order, `BROWNIAN` or `OSCILLATOR`, and it has three parameters: rate, sd and damping.
"""

import math

from pgp.backend.pointers import Pointer, at
from pgp.backend.routine import inlined, inner
from pgp.core.arrays import Array
from pgp.covariance.roots import FLOOR
from pgp.kernels.oscillator import NEAR_CRITICAL

BROWNIAN = 0
OSCILLATOR = 4
WIDTHS = (1, 1, 2, 3, 2)
"""The size of each model's state."""
RATE, SD, DAMPING = range(3)
OMITTED, VALUE, SLOPE = range(3)
"""What a row may read of a term."""
BELOW, DIAGONAL, ABOVE, INTENSITY, HORIZON, UNIT, READOUTS = range(7)
"""The vectors that `describe` writes."""

FORGOTTEN = 60.0
"""After this many decay times, a state has no memory of its past."""
INTENSITIES = (0.0, 2.0, 4.0, 16 / 3, 0.0)
"""Of the white noise. An oscillator's is 4γ."""
SHORT_SWING = 0.01
"""Where (1 + γ) x is below this, the closed form of `short_swing_variance` cancels."""
_SHORT = 0.15  # below this step the closed-form moments cancel, and their series are used
_MOMENTS = tuple(
    tuple(2.0**j * math.factorial(k) / math.factorial(k + 1 + j) for j in range(12, -1, -1))
    for k in (0, 2, 4)
)
_ODD = tuple(1 / math.factorial(2 * k + 3) for k in range(7))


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
    for coefficient in _MOMENTS[0] if order == 1 else _MOMENTS[1] if order == 2 else _MOMENTS[2]:
        series = series * x + coefficient
    m4 = e4 * x * series
    m3 = 0.5 * m4 + 0.25 * e4
    m2 = e3 * series if order == 2 else (2 * m3 + e3) * (1 / 3)
    m1 = m2 + 0.5 * e2
    return e1 * series if order == 1 else 2 * m1 + e1, m1, m2, m3, m4


@inlined
def matern_step(order: int, step: float, a: Pointer, q: Pointer, d: int) -> None:
    """`write_step` for one Matérn term."""
    x = min(step, FORGOTTEN)
    decay = 0.0 if x == FORGOTTEN else math.exp(-x)
    m0, m1, m2, m3, m4 = _moments(x, decay * decay, order)
    intensity = INTENSITIES[order]
    last = (order - 1) * (d + 1)
    a[0] = decay
    q[last] = intensity * m0
    if order > 1:
        a[1] = x * decay
        a[d + 1] = decay
        q[last - 1] = intensity * m1
        q[last - d - 1] = intensity * m2
    if order > 2:
        a[2] = 0.5 * x * x * decay
        a[d + 2] = x * decay
        a[2 * d + 2] = decay
        q[last - 2] = 0.5 * intensity * m2
        q[d] = 0.5 * intensity * m3
        q[0] = 0.25 * intensity * m4


@inlined
def _slowest_decay(damping: float) -> float:
    return damping if damping <= 1 else 1 / (damping + math.sqrt(damping**2 - 1))


@inner
def _free_motion(x: float, damping: float) -> tuple[float, float, float]:
    """The cosine and sine of `pgp.kernels.oscillator.free_motion`, and ∂(cosine + γ sine) / ∂γ."""
    if x * _slowest_decay(damping) >= FORGOTTEN:
        return 0.0, 0.0, 0.0
    excess = (damping - 1) * (damping + 1)
    squared = excess * x * x
    root = math.sqrt(abs(excess))
    if abs(squared) < NEAR_CRITICAL:
        decay = math.exp(-damping * x)
        odd = 0.0
        change = 0.0
        for k in range(len(_ODD) - 1, -1, -1):
            odd = odd * squared + _ODD[k]
            change = change * squared + (2 * k + 2) * _ODD[k]
        sine = decay * (1 + squared * odd)
        return sine + decay * squared * change, x * sine, decay * x**3 * change
    if excess < 0:
        decay = math.exp(-damping * x)
        cosine = decay * math.cos(root * x)
        sine = decay * math.sin(root * x) / root
    else:
        slow = math.exp(-x / (damping + root)) / 2
        fast = math.exp(-x * (damping + root)) / 2
        cosine = slow + fast
        sine = (slow - fast) / root
    return cosine, sine, (x * cosine - sine) / excess


def short_swing_variance(x: float, damping: float) -> float:
    """The variance that an oscillator's position gains in a short step: Lyapunov's series."""
    total = position = cross = 0.0
    velocity = 4 * damping * x
    for k in range(2, 11):
        mixed = velocity - position - 2 * damping * cross
        position = 2 * cross * x / k
        velocity = -(2 * cross + 4 * damping * velocity) * x / k
        cross = mixed * x / k
        total = total + position
    return total


_short_swing_variance = inner(short_swing_variance)


@inner
def _oscillator_step(x: float, damping: float, a: Pointer, q: Pointer, d: int) -> None:
    cosine, sine, _ = _free_motion(x, damping)
    renewed = -math.expm1(-2 * damping * x)
    a[0] = cosine + damping * sine
    a[1] = sine
    a[d] = -sine
    a[d + 1] = cosine - damping * sine
    q[0] = renewed - 2 * damping * sine * a[0]
    q[d] = 2 * damping * sine * sine
    q[d + 1] = renewed + 2 * damping * sine * a[d + 1]
    if (1 + damping) * x < SHORT_SWING:
        q[0] = _short_swing_variance(x, damping)


@inner
def transition_by_damping(x: float, damping: float) -> tuple[float, float, float, float]:
    """The derivative of an oscillator's transition matrix, row by row."""
    _, sine, first = _free_motion(x, damping)
    second = damping * first - x * sine
    return first, second, -second, first - 2 * sine - 2 * damping * second


@inlined
def write_step(
    models: Array, parameters: Pointer, time: float, gap: float, a: Pointer, q: Pointer, d: int
) -> None:
    """Write a step's transition, and the lower triangle of its process noise, over zeros.

    `gap` is inf at a chain's first row.
    """
    for t in range(len(models)):
        model = models[t]
        rate = parameters[3 * t + RATE]
        if model == BROWNIAN:
            a[0] = 0.0 if gap == math.inf else 1.0
            q[0] = time - rate if gap == math.inf else gap
        elif model == OSCILLATOR:
            _oscillator_step(gap * rate, parameters[3 * t + DAMPING], a, q, d)
        else:
            matern_step(model, gap * rate, a, q, d)
        a = at(a, WIDTHS[model] * (d + 1))
        q = at(q, WIDTHS[model] * (d + 1))


@inlined
def readout_of(chain: Pointer, kind: int, d: int) -> Pointer:
    """The weights h with which a kind of row reads the state, followed by two numbers.

    They are the size of its prior variance, and whether it reads nothing but z₀.
    """
    return at(chain, READOUTS * d + kind * (d + 2))


def description_size(d: int, kinds: int) -> int:
    """The room that `describe` needs."""
    return READOUTS * d + kinds * (d + 2)


@inner
def describe(
    models: Array, parameters: Pointer, reads: Array, end: float, chain: Pointer, d: int
) -> None:
    """Write what is constant along a chain that runs until `end`.

    For each entry of the state: its row of D, its white noise, the gap after which it has forgotten
    its past, and its largest variance. Then comes a readout for each row of `reads`.
    """
    for k in range(READOUTS * d + len(reads) * (d + 2)):
        chain[k] = 0.0
    i = 0
    for t in range(len(models)):
        model = models[t]
        rate = parameters[3 * t + RATE]
        sd = parameters[3 * t + SD]
        damping = parameters[3 * t + DAMPING]
        last = i + WIDTHS[model] - 1
        decay = _slowest_decay(damping) if model == OSCILLATOR else 1.0
        for k in range(i, last + 1):
            chain[DIAGONAL * d + k] = -1.0
            chain[ABOVE * d + k] = k < last
            chain[HORIZON * d + k] = 0.0 if model == BROWNIAN else FORGOTTEN / (rate * decay)
            chain[UNIT * d + k] = end - rate if model == BROWNIAN else 1.0
        chain[INTENSITY * d + last] = INTENSITIES[model]
        if model == OSCILLATOR:
            chain[DIAGONAL * d + i] = 0.0
            chain[BELOW * d + last] = -1.0
            chain[DIAGONAL * d + last] = -2 * damping
            chain[INTENSITY * d + last] = 4 * damping
        for kind in range(len(reads)):
            h = readout_of(chain, kind, d)
            if reads[kind, t] == VALUE:
                h[i] = sd
            elif reads[kind, t] == SLOPE:
                h[i] = sd * rate * chain[DIAGONAL * d + i]
                h[i + 1] = sd * rate
        i = last + 1
    for kind in range(len(reads)):
        h = readout_of(chain, kind, d)
        h[d] = FLOOR
        h[d + 1] = len(models) == 1 and reads[kind, 0] == VALUE
        for k in range(d):
            h[d] += h[k] ** 2 * chain[UNIT * d + k]
