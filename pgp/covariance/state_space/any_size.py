"""The filter and its pullback with loops that are not unrolled, so that any state fits."""

from pgp.backend.routine import inner
from pgp.core.arrays import Array
from pgp.covariance.state_space.dynamics import WIDTHS
from pgp.covariance.state_space.gradient import kalman_gradient
from pgp.covariance.state_space.kalman import kalman_filter

_filter = inner(kalman_filter)
_gradient = inner(kalman_gradient)


@inner
def _size(models: Array) -> int:
    size = 0
    for model in models:
        size += WIDTHS[model]
    return size


def any_filter(
    parameters: Array, noise: Array, values: Array, times: Array, starts: Array, models: Array,
    kinds: Array, reads: Array, mode: int, with_variances: int,
    out: Array, logdet: Array, nuggets: Array, least: Array, variances: Array,
    saved: Array, tape: Array, work: Array,
) -> None:  # fmt: skip
    """`kalman_filter`."""
    state = work[: _size(models)]  # only its length is read
    _filter(
        parameters, noise, values, times, starts, models, kinds, reads, mode, with_variances,
        out, logdet, nuggets, least, variances, saved, tape, work, state,
    )  # fmt: skip


def any_gradient(
    parameters: Array, noise: Array, values: Array, times: Array, starts: Array, models: Array,
    kinds: Array, reads: Array, mode: int, with_variances: int,
    out: Array, logdet: float, nuggets: Array, least: float, variances: Array,
    saved: Array, tape: Array, used: Array, seed: Array, logdet_seed: float, nugget_seeds: Array,
    d_parameters: Array, d_noise: Array, d_values: Array,
    paired: Array, own_saved: Array, own_tape: Array, work: Array,
) -> None:  # fmt: skip
    """`kalman_gradient`."""
    state = work[: _size(models)]
    _gradient(
        parameters, noise, values, times, starts, models, kinds, reads, mode, with_variances,
        out, logdet, nuggets, least, variances, saved, tape, used, seed, logdet_seed, nugget_seeds,
        d_parameters, d_noise, d_values, paired, own_saved, own_tape, work, state,
    )  # fmt: skip
