"""The sizes beyond which a kernel or basis is refused, before anything is allocated for it."""

from decimal import Decimal

from pgp.errors import TooLargeError

MOST_FEATURES = 500_000
MOST_INDUCING_POINTS = 20_000
HIGHEST_DEGREE = 1000
MOST_MONOMIAL_FACTORS = 2_000_000
"""The number of monomials times their degree."""


def limited(
    size: int, what: str, remedy: str, unit: str = "functions", limit: int = MOST_FEATURES
) -> int:
    """`size`, if it is within the limit."""
    if size > limit:
        shown = f"{size:,}" if size < 10**15 else f"{Decimal(size):.2e}"
        raise TooLargeError(f"{what} has {shown} {unit}, and the limit is {limit:,}. {remedy}")
    return size


def limited_degree(degree: int, what: str) -> int:
    """`degree`, if it is within the limit."""
    remedy = "Use a lower degree, or a kernel such as ExpQuad."
    return limited(degree, what, remedy, "for its degree", HIGHEST_DEGREE)
