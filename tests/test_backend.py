"""Routines and fused graphs against PyTensor's own evaluation."""

import gc
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import mpmath
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from helpers import UNCOMPILED, logp_and_gradient
from numpy.testing import assert_allclose
from pytensor.gradient import disconnected_grad
from pytensor.graph.traversal import toposort
from pytensor.raise_op import Assert
from scipy import special, stats

import pgp
from pgp.backend import lapack
from pgp.backend.bessel import log_scaled_bessel
from pgp.backend.fuse import Fused, fuse
from pgp.backend.ops import Callback, Primitive, hold
from pgp.backend.routine import Routine, require_shape

RNG = np.random.default_rng(0)
SHAPES = [(), (5,), (5, 4), (700,)]
POINT = [RNG.uniform(0.3, 1.7, shape) for shape in SHAPES]
INDEX = np.array([3, 0, 3, -1, 1, 3])
DATA = RNG.normal(size=(700, 5))


def placeholders():
    return [pt.tensor(shape=shape) for shape in SHAPES]


def sort_and_scale(values, weight, scaled, total, order):
    total[0] = 0.0
    for i in range(len(values)):
        order[i] = 0
        for j in range(len(values)):
            order[i] += values[j] < values[i]
        scaled[order[i]] = weight * values[i]
        total[0] += values[i] ** 2


def sort_and_scale_gradient(values, weight, scaled, total, order, seed, total_seed, dv, dw):
    dw[0] = 0.0
    for i in range(len(values)):
        dv[i] = weight * seed[order[i]] + 2 * total_seed * values[i]
        dw[0] += values[i] * seed[order[i]]


def sort_and_scale_in_jax(values, weight):
    return weight * values.sort(), (values**2).sum()


def _sorted_shapes(values, weight):
    require_shape(values, (5,))
    return [values.shape, (), values.shape]


SORT = Primitive(
    Routine(sort_and_scale, "f1 f0", "f1 f0 i1", _sorted_shapes),
    Routine(sort_and_scale_gradient, "f1 f0 f1 f0 i1 f1 f0", "f1 f0", lambda *_: [(5,), ()]),
    results=2,
    gradients=2,
    twin=f"{__name__}:sort_and_scale_in_jax",
)

UNARY = (
    "abs sqrt exp log log1p expm1 sin cos tanh sigmoid softplus erf erfc gammaln sign floor neg "
    "square reciprocal"
)
GRAPHS = {
    "unary": lambda s, v, m, n: [getattr(pt, name)(n) for name in UNARY.split()],
    "negative": lambda s, v, m, n: [f(-3 * v) for f in (pt.abs, pt.gammaln, pt.softplus, pt.exp)],
    "arithmetic": lambda s, v, m, n: [(m + s) * v[:, None] / (m[0] - 3) - s, s * n * n, n / s],
    "powers": lambda s, v, m, n: [v**p for p in (2, 3, -1, -2, 0.5, 1.5, 0, 1, s)] + [2**m],
    "extremes": lambda s, v, m, n: [
        *(pt.maximum(n, s), pt.minimum(v, 1.0), pt.clip(n, s / 2, s), pt.maximum(v, v)),
        *(m.max(axis=0), m.min(axis=1), n.max()),
    ],
    "logic": lambda s, v, m, n: [
        pt.switch((n > s) & ~(n >= 1.5) | pt.eq(n, n[3]), n, s),
        *((m < 1).any(axis=0), (m <= 1.5).all(axis=1), pt.neq(v, v[0]), (v > 1).sum() * s),
        *(pt.isnan(pt.log(v - 1)), pt.isinf(pt.switch(v > 1, v, -np.inf)), (v - v[0]).astype(bool)),
    ],
    "sums of products": lambda s, v, m, n: [
        *((m * m).sum(), (m * s).sum(axis=0), (m * v[:, None]).sum(axis=1), m * s),
        *((m * s).T.sum(axis=0), (m * s)[1:].sum(), (v * s)[::-1].sum(), (v * v).max()),
    ],
    "sums": lambda s, v, m, n: [
        *(m.sum(), m.sum(axis=0), m.mean(axis=1), n.sum(), m.prod(axis=1), s.sum(), v.prod()),
        (m[:, None, :, None] * m.T[None, :, None, :] * v[:, None, None, None]).sum(axis=(0, 2)),
    ],
    "views": lambda s, v, m, n: [
        *(m.T, m[::-1, 1:3], m[2], m[-1, -2], m.T.ravel(), n.reshape((-1, 7))[::3], v[:0]),
        *(pt.diagonal(m, 1), pt.broadcast_to(v, (3, 5)), m[:1].squeeze(0), pt.full_like(n, s)),
        *pt.split(v, [2, 3], n_splits=2),
    ],
    "gathers": lambda s, v, m, n: [
        *(v[INDEX], m[INDEX], m[:, INDEX], m.T[INDEX, INDEX[::-1]], n[DATA[:, 0] > 0]),
        *(pt.repeat(v, [1, 0, 2, 3, 1]), pt.repeat(m, 2, axis=1), pt.tile(v, 2)),
    ],
    "updates": lambda s, v, m, n: [
        *(v[INDEX].inc(n[:6]), v[INDEX].inc(s), m[1:3].inc(v[:4]), m[0, 1].inc(s)),
        *(pt.zeros((5, 4))[INDEX].inc(m[INDEX]), m[:, 0].set(v), v[[0, 2]].set(s)),
    ],
    "joins": lambda s, v, m, n: [
        *(pt.concatenate([v, np.ones(2), n]), pt.concatenate([m, v[:, None]], axis=1)),
        *(pt.stack([s, 2.0, v[1]]), pt.stack([v, v * s]), pt.diag(v), pt.tril(m)),
    ],
    "products": lambda s, v, m, n: [
        *(v @ v, v @ m, m.T @ m, DATA @ v, n @ DATA, pt.dot(DATA, m), pt.outer(v, m[0])),
        *((DATA * n[:, None]).T @ (DATA * s), n.reshape((20, 35)).T @ n.reshape((35, 20)).T),
        *(n.reshape((7, 20, 5)) @ m, (w := n.reshape((35, 20)) * s).T @ w, w @ w.T),
    ],
    "shapes": lambda s, v, m, n: [n / n.shape[0], pt.arange(v.size) * s, pt.ones(m.shape), v, v],
    "held": lambda s, v, m, n: [hold(v) * v, disconnected_grad(m * s) + s],
    "routines": lambda s, v, m, n: [
        *SORT(m[:, 1] * v, s)[:2],
        SORT(v, 2.0)[1],
        log_scaled_bessel(s, 4),
    ],
}
PARTLY_OUTSIDE = {
    "cholesky": lambda s, v, m, n: [pt.linalg.cholesky(m.T @ m + s * np.eye(4))[2] * s],
    "cumsum": lambda s, v, m, n: [pt.exp(pt.cumsum(v * s)) + pt.arctan(v), pt.arctan(s)],
    "assert": lambda s, v, m, n: [Assert("positive")(v, s > 0) * 2],
    "varying index": lambda s, v, m, n: [m[v.argmax()] * s, n[n > s].sum() * s],
    "after a routine": lambda s, v, m, n: [SORT(pt.cumsum(SORT(v, s)[0]), s)[0]],
}


def pulled_back(outputs, inputs, used):
    rng = np.random.default_rng(1)
    seeds = [rng.normal(size=value.shape) for value in used]
    cost = sum((x * seed).sum() for x, seed in zip(outputs, seeds, strict=False))
    return pt.grad(cost, inputs, disconnected_inputs="ignore")


def assert_fuses(outputs, inputs, point, mode=UNCOMPILED):
    fused = fuse(outputs, inputs)

    def run(values, mode):
        with np.errstate(all="ignore"):
            return pytensor.function(inputs, values, mode=mode, on_unused_input="ignore")(*point)

    values = run(outputs, UNCOMPILED)
    cotangents = [values, values[:1]] if mode is UNCOMPILED else [values]
    gradients = [g for used in cotangents for g in pulled_back(outputs, inputs, used)]
    found = run(fused + [g for used in cotangents for g in pulled_back(fused, inputs, used)], mode)
    for actual, expected in zip(found, values + run(gradients, UNCOMPILED), strict=True):
        assert actual.shape == expected.shape
        assert actual.dtype == expected.dtype
        assert_allclose(actual, expected, rtol=1e-10, atol=1e-12)
    return fused


def operations(outputs):
    return [type(node.op) for node in toposort(outputs)]


@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph_becomes_one_op_with_the_same_values_and_pullbacks(name):
    inputs = placeholders()
    fused = assert_fuses(GRAPHS[name](*inputs), inputs, POINT)
    assert operations([x for x in fused if x.dtype == "float64"]) == [Fused]


@pytest.mark.parametrize("name", PARTLY_OUTSIDE)
def test_what_the_interpreter_lacks_stays_outside(name):
    inputs = placeholders()
    found = operations(assert_fuses(PARTLY_OUTSIDE[name](*inputs), inputs, POINT))
    assert Fused in found
    assert Primitive not in found


@pytest.mark.parametrize("name", ["updates", "joins", "shapes", "routines"])
def test_fused_graphs_under_jax(name):
    pytest.importorskip("jax")
    inputs = placeholders()
    assert_fuses(GRAPHS[name](*inputs), inputs, POINT, mode="JAX")


def test_jax_differentiates_a_fused_graph_and_respects_hold():
    jax = pytest.importorskip("jax")
    v = pt.tensor(shape=(5,))
    (total,) = fuse([SORT(v, 1.0)[1] + (hold(v) * v + disconnected_grad(v**3)).sum()], [v])
    function = pytensor.function([v], total, mode="JAX").vm.jit_fn
    assert_allclose(jax.grad(lambda x: function(x)[0])(POINT[1]), 3 * POINT[1])


KERNELS = {
    "radial": lambda s, v: s * pgp.kernels.Matern52(v[:2]) + pgp.kernels.RatQuad(v[2], s),
    "rough": lambda s, v: pgp.kernels.Matern12(s) * pgp.kernels.ExpQuad(v[:2]),
    "periodic": lambda s, v: pgp.kernels.Periodic(v[0], v[1]) + s * pgp.kernels.Linear(),
}


@pytest.mark.parametrize("name", KERNELS)
def test_kernels_fuse(name):
    s, v = placeholders()[:2]
    fused = assert_fuses([KERNELS[name](s, v)(DATA[:9, :2])], [s, v], POINT[:2])
    assert operations(fused) == [Fused]


EXPONENTS = np.r_[np.linspace(-760, 720, 5001), np.linspace(-3, 3, 999), 709.78, -745.1]
POSITIVE = np.r_[np.geomspace(5e-324, 1e308, 5001), np.linspace(0.4, 2.1, 999), 1 + 2e-16, 1.0]


@pytest.mark.parametrize(
    ("function", "truth", "x"),
    [
        (pt.exp, np.exp, EXPONENTS),
        (pt.sigmoid, special.expit, EXPONENTS[EXPONENTS > -708]),
        (pt.softplus, lambda x: np.logaddexp(x, 0), EXPONENTS),
        (pt.log, np.log, POSITIVE),
        (pt.log1p, np.log1p, np.r_[POSITIVE, -POSITIVE]),
    ],
    ids=["exp", "sigmoid", "softplus", "log", "log1p"],
)
def test_vectorised_functions_are_accurate_over_the_whole_range(function, truth, x):
    x = np.r_[x, np.inf, -np.inf, np.nan, 0, -0.0, -1, -2]
    v = pt.tensor(shape=x.shape)
    with np.errstate(all="ignore"):
        expected = truth(x)
    found = fuse([function(v)], [v])[0].eval({v: x}, mode=UNCOMPILED)
    assert_allclose(found, expected, rtol=5e-16, atol=5e-324)


def test_a_branch_that_is_not_taken_cannot_spoil_the_gradient():
    v = pt.tensor(shape=(3,))
    (total,) = fuse([pt.switch(v > 0, pt.sqrt(v), 0.0).sum()], [v])
    assert_allclose(pt.grad(total, v).eval({v: [-1.0, 0, 4]}, mode=UNCOMPILED), [0, 0, 0.25])


def test_inputs_of_other_types_are_computed_in_double_precision():
    counts = pytensor.shared(np.array([1, 2, 3]))
    single = pt.tensor(dtype="float32", shape=(3,))
    (total,) = fuse([(counts * single.astype("float64") + 1e-10).sum()], [single])
    point = {single: np.ones(3, "float32")}
    assert_allclose(total.eval(point, mode=UNCOMPILED), 6 + 3e-10, rtol=1e-14)
    assert_allclose(pt.grad(total, single).eval(point, mode=UNCOMPILED), [1, 2, 3])


@pytest.mark.parametrize("mode", ["FAST_COMPILE", "NUMBA", "JAX"])
def test_another_length_is_refused(mode):
    if mode == "JAX":
        pytest.importorskip("jax")
    data = pytensor.shared(POINT[1])
    functions = [
        pytensor.function([], output, mode=mode)
        for output in (fuse([data @ DATA[0]], [data])[0], SORT(data, 1.0)[1])
    ]
    assert_allclose([f() for f in functions], [POINT[1] @ DATA[0], POINT[1] @ POINT[1]])
    for length in (1, 4, 6):
        data.set_value(np.ones(length))
        for function in functions:
            with pytest.raises(ValueError, match="set it back or build the model again"):
                function()


def test_second_derivatives_are_refused():
    s, v = placeholders()[:2]
    for value in (fuse([pt.exp(s)], [s])[0], SORT(v, s)[0][0] ** 2):
        with pytest.raises(NotImplementedError, match="first derivatives only"):
            pt.grad(pt.grad(value, s), s)


def compiled_regression(data):
    m = pt.tensor(shape=(5, 4))
    (total,) = fuse([pt.sin(data @ m).sum()], [m])
    return pytensor.function([m], [total, pt.grad(total, m)], mode="NUMBA")


def assert_regression(function, data, m):
    total, gradient = function(m)
    assert_allclose(total, np.sin(data @ m).sum())
    assert_allclose(gradient, data.T @ np.cos(data @ m))


def test_compiled_graphs_that_look_alike_run_their_own_programs():
    first = compiled_regression(DATA)
    second = compiled_regression(DATA[:30])
    assert_regression(first, DATA, POINT[2])
    assert_regression(second, DATA[:30], np.asfortranarray(POINT[2]))
    del first
    gc.collect()
    assert_regression(compiled_regression(DATA[:9]), DATA[:9], POINT[2][::-1])

    def check(scale):
        for _ in range(200):
            assert_regression(second.vm.jit_fn, DATA[:30], scale * POINT[2])

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(check, [1, 2]))


def test_a_model_can_be_cloned_pickled_and_drawn_from():
    with pm.Model() as model:
        s = pm.Normal("s")
        v = pm.Normal("v", shape=5)
        pm.Normal("y", pm.Deterministic("f", fuse([s * (DATA @ v)], [s, v])[0]), shape=700)
    s, v, _, y = POINT
    expected = stats.norm.logpdf(np.r_[s, v, y - s * DATA @ v]).sum()
    assert_allclose(logp_and_gradient(model)(s, v, y)[0], expected)
    copy = cloudpickle.loads(cloudpickle.dumps(pm.observe(model, {"y": y})))
    assert_allclose(logp_and_gradient(copy)(s=s, v=v)[0], expected)
    fixed = pm.do(model, {"s": 2.0})
    v, f = pm.draw([fixed["v"], fixed["f"]], mode="FAST_COMPILE", random_seed=0)
    assert_allclose(f, 2 * DATA @ v)


@pytest.mark.parametrize("kind", ["marginal", "latent", "centred", "likelihood"])
def test_a_gp_can_be_pickled_from_any_end_and_drawn_from(kind):
    x = np.linspace(0, 3, 6)
    y = np.array([0, 1, 3, 2, 0, 1])
    with pm.Model() as model:
        f = pgp.GP("f", kernel=pgp.kernels.Matern52(pm.LogNormal("ls")))
        if kind == "marginal":
            variable = f.observe("y", x, y, 0.5)
        elif kind == "likelihood":
            variable = f.observe("y", x, y, likelihood=pgp.likelihoods.Poisson())
        else:
            variable = pm.Normal("y", f.latent("g", x, centered=kind == "centred"), observed=y)
    point = [np.full(value.type.shape, 0.2) for value in model.value_vars]
    function = logp_and_gradient(model)
    copies = [cloudpickle.loads(cloudpickle.dumps(item)) for item in (model, function, variable)]
    for copy in (logp_and_gradient(copies[0]), copies[1]):
        assert_allclose(np.hstack(copy(*point)), np.hstack(function(*point)))
    mode = "NUMBA" if kind == "marginal" else UNCOMPILED
    assert_allclose(
        pm.draw(copies[2], random_seed=0, mode=mode),
        pm.draw(variable, random_seed=0, mode=UNCOMPILED),
    )


def test_the_inputs_keep_their_order_whatever_the_graph():
    s, v, m, _ = placeholders()
    for output in (s * v + m[:, 0], m[:, 0] * v + s):
        assert fuse([output], [v, m, s])[0].owner.inputs == [v, m, s]


def test_a_callback_runs_under_numba():
    v = pt.tensor(shape=(5,))
    assert_allclose(
        Callback(np.sort, 5)(hold(v)).eval({v: POINT[1]}, mode="NUMBA"), sorted(POINT[1])
    )


@pytest.mark.parametrize("argument", [1e-3, 2.0, 500.0, 3e6])
def test_bessel_logs_and_slopes(argument):
    def exact(a, order):
        return mpmath.log(mpmath.besseli(order, a)) - a

    s = pt.dscalar()
    logs = log_scaled_bessel(s, 6)
    values, slope = pytensor.function([s], [logs, pt.grad(logs[4], s)], mode=UNCOMPILED)(argument)
    assert_allclose(values, np.log(special.ive(np.arange(6), argument)), rtol=1e-10)
    with mpmath.workdps(40):
        assert_allclose(slope, float(mpmath.diff(lambda a: exact(a, 4), argument)), rtol=1e-8)


def test_a_lapack_with_wide_integers_is_refused():
    with pytest.raises(ImportError, match="32-bit integers"):
        lapack.require_32_bit_integers("void (char *, int64_t *, double *, int64_t *, int64_t *)")
