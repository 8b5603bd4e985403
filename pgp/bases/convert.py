"""Turns a kernel into a basis, sized for a tolerance."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pgp.bases.approximation import each_lengthscale
from pgp.bases.base import Basis, Expanded, Induced
from pgp.bases.harmonic import Harmonic, fewest_harmonics
from pgp.bases.hilbert import Hilbert, box_for, sizes, widenings
from pgp.bases.hilbert_size import smallest_box
from pgp.core.arrays import INTERPRETED
from pgp.core.tree import rewrite, tensors_in
from pgp.errors import InputError
from pgp.inputs import Table
from pgp.kernels import ChangePoint, Kernel, Scaled
from pgp.kernels.base import Product, Sum
from pgp.kernels.declarations import declares, has_foreign_formula

PRIOR_BULK = (0.025, 0.975)
_PRIOR_DRAWS = 2000


def to_basis(kernel: Kernel, domain: Any, m: Any, c: Any, tol: float) -> Basis:
    """A basis whose covariance is within `tol` times the variance of the kernel's on `domain`."""
    converted = kernel.inner if isinstance(kernel, Induced) else _convert(kernel, domain, m, c, tol)
    return converted if isinstance(converted, Basis) else Expanded(converted)


def _convert(kernel: Any, domain: Any, m: Any, c: Any, tol: float) -> Kernel:
    if kernel.finite:
        return kernel
    if isinstance(kernel, Sum | Product):
        # Relative errors add up in a product. In a sum, none exceeds the largest.
        shares = sum(not part.finite for part in kernel.parts) if isinstance(kernel, Product) else 1
        each = (1 + tol) ** (1 / shares) - 1 if shares > 1 else tol
        return type(kernel)([_convert(part, domain, m, c, each) for part in kernel.parts])
    if isinstance(kernel, ChangePoint) and not has_foreign_formula(kernel):
        before, after = (_convert(k, domain, m, c, tol) for k in (kernel.before, kernel.after))
        return kernel.replace(before=before, after=after)
    if isinstance(kernel, Scaled) and not has_foreign_formula(kernel):
        return kernel.replace(kernel=_convert(kernel.kernel, domain, m, c, tol))
    if declares(kernel, "log_harmonics"):
        unnamed = kernel.on is None and isinstance(domain, Table) and not domain.named
        columns = len(domain.raw) if unnamed else 1
        size = fewest_harmonics(likely_shapes(kernel), tol, columns) if m is None else np.max(m)
        return Harmonic(kernel, size, tol=tol)
    if declares(kernel, "log_spectrum"):
        lo, hi, _ = box_for(kernel, domain, m)
        if m is None or c is None:
            m = None if m is None else sizes(m, len(lo))
            c = None if c is None else widenings(c, len(lo))
            m, c = smallest_box(likely_shapes(kernel), (hi - lo) / 2, tol, m, c)
        return Hilbert(kernel, domain, m, c, tol=tol)
    raise InputError(
        f"{kernel!r} has no automatic basis. Keep that component in kernel space (GPs in the two "
        "spaces can be added), or use bases.Nystrom."
    )


def likely_shapes(kernel: Any) -> Sequence[Any]:
    """Fixed versions of the kernel at the two ends of the bulk of its prior."""
    shape = kernel.replace(sd=1.0, period=1.0)
    tensors = tensors_in(shape)
    if not tensors:
        return [shape]
    import pymc as pm

    try:
        draws = pm.draw(tensors, draws=_PRIOR_DRAWS, random_seed=0, mode=INTERPRETED)
    except NotImplementedError as error:
        raise InputError(
            f"The basis for {kernel!r} cannot be sized, because the prior of its lengthscale "
            "cannot be drawn from. Give it a proper prior, or pass m and c."
        ) from error
    ends = []
    for level in PRIOR_BULK:
        values = {
            t: np.quantile(np.abs(d), level, axis=0) for t, d in zip(tensors, draws, strict=True)
        }
        ends.append(rewrite(shape, lambda item, at=values: at.get(item, item)))  # type: ignore[misc]
    if not all(each_lengthscale(end, 1).min() > 0 for end in ends):
        raise InputError(f"The prior of {kernel!r} puts its lengthscale at 0. Choose another.")
    return ends
