"""Base of test_hard_cases.py, through PyMC's own tools and through nested declarations."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytest
from helpers import UNCOMPILED, finite_differences, logp_and_gradient, trace
from numpy.testing import assert_allclose
from pymc.model.fgraph import clone_model
from scipy import stats
from test_hard_cases import LOGP, MEAN, VAR, X, Y

import pgp
from pgp import GP, PerGroup, bases, kernels, likelihoods

SOLVERS = ["dense", "blocks", "state_space", "low_rank"]
TABLE = {"x": X, "site": ["north"] * 5}
SITES = {"x": np.tile(X, 2), "site": np.repeat(["north", "south"], 5)}


def base(ls=0.7):
    return GP("f", kernel=kernels.Matern52(ls, on="x"), by="site")


def lengthscale():
    """A variable that can be drawn and cloned, and adds nothing to logp at 0.7."""
    return pm.Uniform("ls", 0.25, 1.25, default_transform=None)


def wrong_length():
    return pytest.raises((ValueError, AssertionError), match="(?i)length|shape")


def with_data(solver):
    with pm.Model() as model:
        data = {"response": Y + X, "sigma": np.full(5, 0.1), "offset": X}
        y, sigma, offset = (pm.Data(name, values) for name, values in data.items())
        base(lengthscale()).observe("y", TABLE, y, sigma, offset=offset, solver=solver)
    return model, data


def assert_other_lengths_raise(model, data, evaluate, expected):
    for name, values in data.items():
        for length in (1, 4, 6, 5000):
            model[name].set_value(np.resize(values, length))
            with wrong_length():
                evaluate()
        model[name].set_value(values)
        assert_allclose(evaluate(), expected)


@pytest.mark.parametrize(
    ("solver", "mode"),
    [*((solver, UNCOMPILED) for solver in SOLVERS), ("dense", "NUMBA"), ("state_space", "JAX")],
    ids=[*SOLVERS, "numba", "jax"],
)
def test_a_compiled_function_refuses_data_of_another_length(solver, mode):
    if mode == "JAX":
        pytest.importorskip("jax")
    model, data = with_data(solver)
    compiled = logp_and_gradient(model, mode)
    assert_other_lengths_raise(model, data, lambda: compiled(0.7)[0], LOGP)


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_new_function_refuses_data_of_another_length(solver):
    model, data = with_data(solver)
    for name, values in data.items():
        for length in (1, 6):
            pm.set_data({name: np.resize(values, length)}, model=model)
            with wrong_length():
                logp_and_gradient(model)(0.7)
            if name != "response":
                with wrong_length():
                    pm.draw(model["y"], mode=UNCOMPILED)
                with wrong_length():
                    pgp.posterior(trace(ls=[0.7]), model=model).summary(TABLE)
        pm.set_data({name: values}, model=model)


def test_a_latent_offset_of_another_length():
    with pm.Model() as model:
        values = base().latent("F", TABLE, offset=pm.Data("offset", Y))
    compiled = pytensor.function([model["f_whitened"]], values, mode=UNCOMPILED)
    assert_other_lengths_raise(model, {"offset": Y}, lambda: compiled(np.zeros(5)), Y)


@pytest.mark.parametrize("name", ["response", "sigma", "offset"])
def test_a_clone_keeps_its_own_data(name):
    model, data = with_data("auto")
    clone = clone_model(model)
    pm.set_data({name: data[name] + 0.25}, model=model)
    assert_allclose(logp_and_gradient(clone)(0.7)[0], LOGP)
    changed = logp_and_gradient(model)(0.7)[0]
    pm.set_data({name: np.resize(data[name], 7)}, model=model)
    pm.set_data({name: data[name] + 0.25}, model=clone)
    assert_allclose(logp_and_gradient(clone)(0.7)[0], changed)
    assert abs(changed - LOGP) > 0.01


@pytest.mark.parametrize("how", ["observe", "whitened", "centered"])
def test_a_clone_keeps_its_own_inputs(how):
    with pm.Model() as model:
        f = GP("f", kernel=kernels.Matern52(0.7))
        x = pm.Data("x", X)
        if how == "observe":
            f.observe("y", x, Y, 0.1, offset=pm.Flat("level"))
        else:
            pm.Normal("y", f.latent("F", x, centered=how == "centered"), 0.1, observed=Y)
    point = 0.0 if how == "observe" else Y
    before = logp_and_gradient(model)(point)[0]
    clone = clone_model(model)
    pm.set_data({"x": X**2}, model=model)
    assert_allclose(logp_and_gradient(clone)(point)[0], before)
    pm.set_data({"x": X**2}, model=clone)
    with pytest.raises(pgp.InputError, match="set_data"):
        logp_and_gradient(clone)(point)


@pytest.mark.parametrize("solver", SOLVERS)
def test_logp_of_a_batch(solver):
    batch = np.random.default_rng(0).normal(size=(2, 3, 5))
    with pm.Model():
        variable = base().observe("y", TABLE, Y, 0.1, solver=solver)
    expected = stats.multivariate_normal(cov=kernels.Matern52(0.7)(X) + 0.01 * np.eye(5))
    assert_allclose(pm.logp(variable, batch).eval(mode=UNCOMPILED), expected.logpdf(batch))
    with wrong_length():
        pm.logp(variable, batch[..., :4]).eval(mode=UNCOMPILED)


def test_variables_and_data_with_dims():
    with pm.Model(coords={"row": range(5), "site": ["south", "north"]}) as model:
        ls = pmd.Flat("ls", dims="site")
        x, y, sigma = (
            pmd.Data(name, values, dims="row")
            for name, values in {"x": X, "response": Y, "sigma": np.full(5, 0.1)}.items()
        )
        base(PerGroup(ls)).observe("y", TABLE | {"x": x}, y, sigma, dims="row")
    assert_allclose(logp_and_gradient(model)([5.0, 0.7])[0], LOGP)
    fit = pgp.posterior(trace(ls=[[5.0, 0.7]]), model=model)
    assert_allclose(fit.summary({"x": [0.5, 1.5], "site": "north"})["mean"], MEAN)
    pm.set_data({"response": 2 * Y}, model=model)
    assert_allclose(
        logp_and_gradient(model)([5.0, 0.7])[0], base().condition(TABLE, 2 * Y, 0.1).logp
    )
    pm.set_data({"x": X**2}, model=model)
    with pytest.raises(pgp.InputError, match="set_data"):
        logp_and_gradient(model)([5.0, 0.7])


def test_centered_by_component():
    f = GP("a", kernel=kernels.Matern52(0.7)) + GP("b", kernel=kernels.Matern12(2.0))
    f += GP("c", basis=bases.Polynomial(1))
    with pm.Model() as model:
        f.latent("F", X, centered={"a": True, "b": False, "c": True})
    assert [v.name for v in model.free_RVs] == ["a_values", "b_whitened", "c_coefficients"]
    for centered in ({"d": True}, {"a": "no"}, ["a"], "a", {"total": True}):
        with pm.Model(), pytest.raises(pgp.InputError):
            f.latent("F", X, centered=centered)


@pytest.mark.parametrize("how", ["observe", "latent", "basis", "likelihood"])
def test_one_name_in_two_nested_models(how):
    with pm.Model() as model:
        for name, ls in (("left", 0.7), ("right", 3.0)):
            with pm.Model(name):
                f = base(ls * pm.Flat("stretch", initval=1.0))
                if how == "observe":
                    f.observe("y", TABLE, Y, 0.1)
                elif how == "likelihood":
                    base(ls).observe("y", TABLE, Y > 0.6, likelihood=likelihoods.Bernoulli())
                elif how == "latent":
                    f.latent("y", TABLE, centered=True)
                else:
                    GP("f", basis=bases.Polynomial(int(ls) + 1)).latent("y", X)
    names = {variable.name for variable in model.free_RVs}
    assert len(names) == (2 if how == "observe" else 4)
    if how not in ("observe", "latent"):
        return
    draws = {name: [Y if "values" in name else 1.0] for name in names}
    for name, ls in (("left", 0.7), ("right", 3.0)):
        new = {"x": [1.5], "site": "north"}
        expected = base(ls).condition(TABLE, Y, 0.1 * (how == "observe")).mean(new)
        fit = pgp.posterior(trace(**draws), f"{name}::y", model=model)
        assert_allclose(fit.summary(new)["mean"], expected)


@pytest.mark.parametrize("solver", SOLVERS)
def test_observe_under_float32(solver):
    with pytensor.config.change_flags(floatX="float32"):
        with pm.Model() as model:
            base(lengthscale()).observe("y", TABLE, Y + 0.1, 0.1, offset=0.1, solver=solver)
        logp, gradient = logp_and_gradient(model)(np.float32(0.7))
        idata = trace(ls=[0.7])
        idata["observed_data"] = pm.backends.arviz.dict_to_dataset(
            {"y": (Y + 0.1).astype("float32")}, sample_dims=[]
        )
        fit = pgp.posterior(idata, model=model)
        summary = fit.summary({"x": [0.5, 1.5], "site": "north"})
        drawn = pm.draw(model["y"], mode=UNCOMPILED)
    assert_allclose([logp, gradient], [LOGP, 2.42168538669], rtol=1e-6)
    assert_allclose([summary["mean"], summary["sd"] ** 2], [MEAN, VAR], rtol=1e-6)
    assert np.isfinite(drawn).all()


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("solver", SOLVERS[:3])
def test_latent_under_float32(solver, centered):
    def evaluated(precision):
        with pytensor.config.change_flags(floatX=precision), pm.Model() as model:
            f = base(pm.Flat("ls", initval=0.75)) + GP("line", basis=bases.Polynomial(1, on="x"))
            pm.Normal("y", f.latent("F", TABLE, centered=centered, solver=solver), observed=Y)
            values = [np.array(0.75), Y, Y[:2]]
            typed = [v.astype(free.dtype) for v, free in zip(values, model.value_vars, strict=True)]
            draws = {free.name: [v] for v, free in zip(values, model.free_RVs, strict=True)}
            summary = pgp.posterior(trace(**draws)).summary({"x": [1.5], "site": "north"})
            return np.hstack([*logp_and_gradient(model)(*typed), summary["mean"], summary["sd"]])

    assert_allclose(evaluated("float32"), evaluated("float64"), rtol=1e-5)


def test_a_likelihood_under_float32():
    with pytensor.config.change_flags(floatX="float32"), pm.Model() as model:
        f = base(pm.LogNormal("ls"))
        f.observe("y", TABLE, [0, 2, 5, 1, 0], likelihood=likelihoods.Poisson())
        point = [np.full(v.type.shape, 0.1, v.dtype) for v in model.value_vars]
        assert all(np.isfinite(result).all() for result in logp_and_gradient(model)(*point))


@pytest.mark.parametrize("solver", ["auto", "dense", "blocks"])
def test_a_warped_kernel_with_a_lengthscale_for_each_group(solver):
    def declare(north):
        ls = PerGroup([north, 2.0], ["north", "south"])
        kernel = kernels.Warped(kernels.Matern52(ls), np.sqrt, on="x")
        return GP("f", kernel=kernel, by="site")

    table = SITES | {"x": SITES["x"] ** 2}
    expected = LOGP + base(2.0).condition(TABLE, Y, 0.1).logp
    new = {"x": [0.25, 2.25], "site": "north"}
    post = declare(0.7).condition(table, np.tile(Y, 2), 0.1, solver=solver)
    assert_allclose([post.mean(new), post.var(new)], [MEAN, VAR])
    with pm.Model() as model:
        declare(pm.Flat("ls", initval=0.7)).observe("y", table, np.tile(Y, 2), 0.1, solver=solver)
    assert_allclose(
        [post.logp, *logp_and_gradient(model)(0.7)], [expected, expected, 2.42168538669]
    )
    assert_allclose(pgp.posterior(trace(ls=[0.7]), model=model).summary(new)["mean"], MEAN)
    with pm.Model() as model:
        declare(pm.Flat("ls", initval=0.7)).latent("F", table, centered=True, solver=solver)
    fit = pgp.posterior(trace(ls=[0.7], f_values=[np.ones(10)]), model=model)
    exact = base().condition(TABLE, np.ones(5)).mean({"x": [0.5, 1.5], "site": "north"})
    assert_allclose(fit.summary(new)["mean"], exact)


def coregion(labels):
    outputs = kernels.Coregion(np.ones((2, 1)), [0.5, 0.5], on="site", labels=labels)
    return GP("f", kernel=kernels.Matern52(0.7, on="x") * outputs)


@pytest.mark.parametrize("near", ["North", "north ", "north\N{NO-BREAK SPACE}"])
def test_a_label_that_is_nearly_one_of_coregion_s(near):
    post = coregion(["north", "south"]).condition(SITES, np.tile(Y, 2), 0.1)
    with pytest.raises(pgp.InputError, match="'north'"):
        post.mean({"x": [0.5], "site": near})
    with pytest.raises(pgp.InputError, match="'north'"):
        coregion([near, "south"]).condition(SITES, np.tile(Y, 2), 0.1)


@pytest.mark.parametrize(("key", "label"), [(True, 1), (1, True), (False, 0), (0, False), (1, 1.0)])
def test_per_group_keys_that_a_dict_takes_to_be_equal(key, label):
    f = base(PerGroup({key: 0.7}, new=5.0))
    assert_allclose(f.condition({"x": X, "site": [label] * 5}, Y, 0.1).logp, LOGP)


@pytest.mark.parametrize("solver", ["auto", "dense", "low_rank"])
@pytest.mark.parametrize("listed", [["north"], ["north", "south"]])
def test_a_finite_term_whose_value_for_new_groups_is_random(solver, listed):
    def declare(sd):
        scale = PerGroup(dict.fromkeys(listed, 0.5), new=sd)
        return GP("f", kernel=kernels.Linear(sd=scale, on="x"), by="site")

    def evidence(sd):
        scale = np.where(np.isin(SITES["site"], listed), 0.5, sd[0]) * SITES["x"]
        covariance = np.outer(scale, scale) * np.equal.outer(*[SITES["site"]] * 2)
        return stats.multivariate_normal(cov=covariance + 0.01 * np.eye(10)).logpdf(np.tile(Y, 2))

    with pm.Model() as model:
        declare(pm.Flat("sd", initval=2.0)).observe("y", SITES, np.tile(Y, 2), 0.1, solver=solver)
    logp, gradient = logp_and_gradient(model)(2.0)
    assert_allclose(logp, evidence([2.0]))
    assert_allclose(gradient, finite_differences(evidence, np.array([2.0]), 1e-3), atol=1e-6)
    fit = pgp.posterior(trace(sd=[1.0, 7.0]), model=model)
    new = {"x": [2.0], "site": "east"}
    assert_allclose(fit.summary(new)["sd"], 2 * np.sqrt((1 + 49) / 2))
    assert np.isfinite(fit.predict(new)["total"]).all()


def test_data_with_dims_under_a_likelihood():
    def logp(data):
        with pm.Model(coords={"row": range(5)}) as model:
            counts = data("counts", np.array([0, 2, 5, 1, 0]), dims="row")
            base().observe("y", TABLE, counts, likelihood=likelihoods.Poisson())
        return logp_and_gradient(model)(np.zeros(model.value_vars[0].type.shape))[0]

    assert_allclose(logp(pmd.Data), logp(pm.Data))
