"""Problems large enough to cross the solvers' segments and buffers, against the naive reference."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import reference as ref
from cases import THETA, Case, by_row, curve, each
from helpers import finite_differences, logp_and_gradient
from numpy.testing import assert_allclose

from pgp import GP, bases


def _chains():
    """Groups that end at, just after and between the filter's segments; the first is regular."""
    rng, lengths = np.random.default_rng(0), [256, 1, 300, 43]
    gaps = np.where(np.arange(600) < 256, 2.0**-6, rng.exponential(0.02, 600))
    gaps[400] = 100.0  # long enough for the state to forget
    table = pd.DataFrame({"id": np.repeat(list("abcd"), lengths), "u": rng.uniform(-1, 1, 600)})
    table["t"] = pd.Series(gaps).groupby(table["id"]).cumsum()
    return table.sample(frac=1, random_state=0)


def _groups():
    """Sixty ragged groups on twenty days. A third share their days, and some of those an item."""
    rng = np.random.default_rng(0)
    days = [rng.permutation(20)[: rng.integers(1, 9)] if k % 3 else range(4) for k in range(60)]
    table = pd.DataFrame(
        [(0.25 * day, k, k % 2 and k % 7) for k, own in enumerate(days) for day in own],
        columns=["t", "id", "item"],
    )
    return table.assign(u=rng.uniform(-1, 1, len(table))).sample(frac=1, random_state=0)


def _sizes():
    """Groups on both sides of each size at which the loops hand over to LAPACK, and many items."""
    rng, sizes = np.random.default_rng(0), [3, 4, 7, 8, 9, 17, 32, 33, 160, 161]
    table = pd.DataFrame({"id": np.repeat(range(len(sizes)), sizes)})
    return table.assign(t=rng.uniform(0, 5, len(table)), item=rng.integers(0, 200, len(table)))


def chain(a, b):
    return curve("Matern32", a, b, by="id"), {"f": each("Matern32", a, b, "t")}


def block(a, b):
    return curve("ExpQuad", a, b, by="id"), {"f": each("ExpQuad", a, b, "t")}


def basis(a, b):
    def waves(t):
        return np.column_stack([np.ones(len(t)), np.sin(t), np.cos(t)])

    truth = ref.features(lambda rows: a * waves(rows["t"].to_numpy()))
    return GP("waves", basis=bases.Functions(waves, sd=a, on="t")), {"waves": truth}


def shared(a, b):
    return curve("Matern52", b, a, name="shared"), {"shared": ref.radial("Matern52", b, a)}


def items(a, b):
    truth = ref.product(ref.constant(b), ref.same("item"))
    return GP("item", basis=bases.Indicator(on="item", sd=b)), {"item": truth}


def case_of(solver, table, *parts, **options):
    def declare(a, b):
        first, *rest = (part(a, b)[0] for part in parts)
        return sum(rest, first)

    def truth(a, b):
        return {name: kernel for part in parts for name, kernel in part(a, b)[1].items()}

    return Case(solver, declare, truth, table, **options)


CASES = {
    "chains": case_of("state_space", _chains(), chain),
    "chains with noise by row": case_of("state_space", _chains(), chain, noise=by_row),
    "chains and a basis": case_of("state_space", _chains(), chain, basis),
    "one block and a basis": case_of("auto", _chains()[:150], shared, basis),
    "many distinct inputs": case_of("low_rank", _sizes()[:60], shared),
    "groups and a kernel": case_of("blocks", _groups(), block, shared),
    "groups and a basis": case_of("blocks", _groups(), block, basis),
    "groups and items": case_of("blocks", _groups(), block, items),
    "groups of all sizes": case_of("blocks", _sizes(), block),
    "groups of all sizes and items": case_of("blocks", _sizes(), block, items),
    "groups with noise by row": case_of("blocks", _groups(), block, shared, items, noise=by_row),
}


def observed(case):
    with pm.Model() as model:
        a, b, s, shift = pm.Flat("theta", shape=4, initval=[*THETA, 0.0])
        sigma = case.noise(s, case.rows)
        case.declare(a, b).observe("y", case.rows, case.y, sigma, offset=shift, solver=case.solver)
    return logp_and_gradient(model)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES.keys())
def test_the_evidence_and_its_gradient(case):
    def truth(theta):
        noise = case.noise(theta[2], case.rows)
        return ref.Reference(case.truth(*theta[:2]), case.rows, case.y - theta[3], noise).logp

    point = np.append(THETA, 0.0)
    logp, gradient = observed(case)(point)
    assert_allclose([logp, case.conditional().logp], truth(point), rtol=1e-10)
    assert_allclose(gradient, finite_differences(truth, point), rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize("name", ["chains", "chains and a basis"])
def test_prediction_along_long_chains(name):
    case = CASES[name]
    post, truth, new = case.conditional(), case.reference(), case.rows[::40].eval("t = t + 0.01")
    assert_allclose(post.mean(new), truth.mean(new), atol=1e-9)
    assert_allclose(post.var(new), np.diag(truth.cov(new)), atol=1e-9)


@pytest.mark.parametrize("name", ["chains", "groups and a kernel", "groups and a basis"])
def test_a_singular_covariance_has_no_density(name):
    assert observed(CASES[name])([0.9, 0.0, 0.0, 0.0])[0] == -np.inf
