"""The figures hold the right numbers on the right axes."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from cases import CASES, THETA
from helpers import trace
from matplotlib import dates
from numpy.testing import assert_allclose
from test_conformance import observed_model

import pgp
from pgp import GP, bases, kernels, plots
from pgp.core import progress


@pytest.fixture(autouse=True)
def closed_figures():
    yield
    plt.close("all")


def test_a_band_on_dates():
    days = pd.date_range("2024-01-01", periods=20, freq="7D", name="week")
    post = GP("f", kernel=kernels.Matern52("30D")).condition(days, np.sin(np.arange(20)), 0.3)
    ax = plt.subplots()[1]
    assert plots.band(post, days[::-1], draws=3, ax=ax) is ax
    data, mean, *draws = ax.lines
    assert_allclose(mean.get_ydata(), post.mean(days))
    assert len(draws) == 3 and (data.get_xdata() == days).all()
    upper = ax.collections[0].get_paths()[0].vertices[:, 1].max()
    assert_allclose(upper, (post.mean(days) + 1.598193 * np.sqrt(post.var(days))).max(), rtol=1e-6)
    assert isinstance(ax.xaxis.get_major_formatter(), dates.ConciseDateFormatter)
    assert ax.get_xlabel() == plots.band(post).get_xlabel() == "week"


def test_small_multiples_show_each_group_its_own_data():
    case = CASES["shared blocks"]
    fit = pgp.posterior(trace(theta=[THETA]), model=observed_model(case))
    axes = fit.plot()
    assert [ax.get_title() for ax in axes] == [f"id {label}" for label in "abcde"]
    assert_allclose(axes[1].lines[0].get_ydata(), case.y[case.rows["id"] == "b"])
    days, mean = axes[1].lines[1].get_data()
    assert_allclose(mean, case.reference().mean(pd.DataFrame({"day": days, "id": "b"})), atol=1e-9)
    assert [len(ax.lines) for ax in plots.components(fit)] == [1, 5]


def test_maps_and_effects():
    post = CASES["grid"].conditional()
    assert [ax.get_title() for ax in plots.surface(post)] == ["y: mean", "y: sd"]
    with pytest.raises(pgp.InputError, match="one input"):
        plots.band(post)
    post = CASES["basis"].conditional()
    effects = plots.components(post)[1].lines[0].get_ydata()
    assert_allclose(effects, post.mean({"id": list("abcdef")}, component="item"))


def test_prior_draws_and_basis_functions():
    x, basis = np.linspace(0, 1, 30), bases.Spline([0, 0.5, 1])
    assert_allclose([line.get_ydata() for line in plots.basis(basis, x).lines], basis(x).T)
    with pm.Model():
        f = GP("f", kernel=kernels.Constant(1e-9), mean=pm.Normal("level", 10, 1))
    levels = [line.get_ydata()[0] for line in plots.prior(f, x, draws=4, random_seed=0).lines]
    assert len(set(np.round(levels, 3))) == 4 and min(levels) > 5


def test_objects_print_as_text_and_html():
    with pm.Model():
        f = GP("<f>", kernel=kernels.Matern52(pm.HalfNormal("ls"), on="t"), by="id")
    assert "Matern52(ls=ls, sd=1, on='t'), by id" in repr(f) and "&lt;f&gt;" in f._repr_html_()


def test_a_progress_bar_appears_only_on_long_work(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert list(progress.tracked(range(5), "Working")) == list(range(5))
    assert not capsys.readouterr().err
    monkeypatch.setattr(progress, "_PATIENCE", -1)
    assert list(progress.tracked(range(5), "Working")) == list(range(5))
    assert "Working" in capsys.readouterr().err
