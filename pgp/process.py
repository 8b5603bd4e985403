"""`GP`: the front door."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pgp.bases import Basis, Functions
from pgp.bases.approximation import tolerance
from pgp.bases.base import Induced
from pgp.bases.convert import to_basis
from pgp.conditional import Conditional
from pgp.conditioning.guards import require_pointwise, warn_if_coarse
from pgp.core.arrays import is_tensor
from pgp.core.display import Printable, Section
from pgp.core.tree import describe, rewrite, tensors_in, walk
from pgp.errors import InputError
from pgp.inputs import Pairs, Table
from pgp.inputs.rows import as_keys
from pgp.inputs.table import is_lazy
from pgp.kernels import Kernel
from pgp.kernels.from_pymc import as_kernel
from pgp.parameters.functions import Function
from pgp.parameters.values import ANY_SIGN, PerGroup, parameter
from pgp.plan.observations import Observations, read_inputs
from pgp.plan.out_of_core import reduce_lazy
from pgp.plan.problem import Problem
from pgp.plan.report import Plan
from pgp.terms import Component

RESERVED_NAMES = ("total", "observed", "chain", "draw", "point")


class GP(Printable):
    """A Gaussian process: one random function, declared by a kernel or by a basis.

    A GP is immutable. ``f + g`` is the GP of the sum, and keeps the components' names.

    Parameters
    ----------
    name : str
        Names this component in results.
    kernel : pgp kernel or pm.gp.cov object, optional
        The covariance function.
    basis : pgp basis, list of functions or function, optional
        The f_k of F = Σ A_k f_k, with A ~ N(0, I). Give either `kernel` or `basis`.
    mean : float, tensor, PerGroup or callable
        The prior mean. A function receives the columns that the kernel or basis reads (a 1-D array
        for one), and reads any other column of a table as ``x["name"]``.
    by : str, int or list, optional
        Each level of this column, or combination of columns, gets an independent copy.
    sum_to_zero : bool
        Centre the groups, so that they sum to zero at every input and a shared curve is
        identified. With several `by` columns, that holds within each level of the earlier ones.
        A new group is an unconstrained draw from the prior.

    Examples
    --------
    >>> f = GP("f", basis=[lambda x: 1.0, lambda x: x, lambda x: x**2])
    >>> f.condition([0.0, 1.0], [1.0, 3.0]).mean([2.0]).round(6)
    array([7.])
    """

    _components: tuple[Component, ...]

    def __init__(
        self,
        name: str,
        *,
        kernel: Any = None,
        basis: Any = None,
        mean: Any = 0.0,
        by: Any = None,
        sum_to_zero: bool = False,
    ) -> None:
        if not isinstance(name, str) or not name or name in RESERVED_NAMES:
            raise InputError(
                f"A GP's name must be a string other than {RESERVED_NAMES}, not {name!r}."
            )
        is_function = callable(mean) and not is_tensor(mean)
        component = Component(
            name=name,
            kernel=_covariance(kernel, basis),
            mean=_mean_function(mean) if is_function else parameter(mean, "mean", ANY_SIGN),
            by=as_keys(by, "by"),
            sum_to_zero=bool(sum_to_zero),
        )
        vars(self)["_components"] = (_with_groups(component),)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("A GP is immutable. Declare a new one.")

    def __add__(self, other: "GP") -> "GP":
        if isinstance(other, int) and other == 0:  # where the built-in sum starts
            return self
        if not isinstance(other, GP):
            raise InputError(f"A GP adds to another GP, not to {other!r}. Use mean= or offset=.")
        if repeated := set(self.components) & set(other.components):
            raise InputError(
                f"Two components are called {repeated.pop()!r}. Give each its own name."
            )
        return from_components(self._components + other._components)

    __radd__ = __add__

    @property
    def name(self) -> str:
        """The name, or for a sum the components' names joined by " + "."""
        return " + ".join(component.name for component in self._components)

    @property
    def components(self) -> dict[str, "GP"]:
        """Each component as a GP of its own, by name."""
        return {component.name: from_components([component]) for component in self._components}

    @property
    def kernel(self) -> Kernel | None:
        """A single component's kernel, or None if it is in weight space."""
        component = self._single("kernel")
        return None if component.in_weight_space else component.kernel

    @property
    def basis(self) -> Basis | None:
        """A single component's basis, or None if it is in kernel space."""
        kernel = self._single("basis").kernel
        return kernel if isinstance(kernel, Basis) else None

    def in_kernel_space(self) -> "GP":
        """The same process, with each basis replaced by its kernel κ = Σ f_k f_k. It is exact."""
        return from_components(
            [
                c.replace(kernel=Induced(c.kernel)) if c.in_weight_space else c
                for c in self._components
            ]
        )

    def in_weight_space(
        self, domain: Any, *, m: Any = None, c: Any = None, tol: float = 0.01
    ) -> "GP":
        """The process with each kernel replaced by a basis that approximates it.

        Parameters
        ----------
        domain : (lo, hi) or inputs
            Where the bases must hold. Include the inputs you will predict at.
        m, c : optional
            The size and widening of `bases.Hilbert`; `m` also sets `bases.Harmonic`. By default
            they are the smallest that meet `tol`.
        tol : float
            The largest covariance error on the domain, as a share of the variance. For a random
            lengthscale it holds across the central 95% of the prior.

        Raises
        ------
        TooLargeError
            If no basis of a reasonable size meets `tol`.
        """
        region = domain if isinstance(domain, tuple) else read_inputs(self._components, domain)
        return from_components(
            [
                part
                if part.in_weight_space
                else part.replace(kernel=to_basis(part.kernel, region, m, c, tolerance(tol)))
                for part in self._components
            ]
        )

    def condition(self, x: Any, y: Any, sigma: Any = 0.0, *, solver: str = "auto") -> Conditional:
        """The exact posterior given y = F(x) + noise, for fixed hyperparameters.

        Parameters
        ----------
        x : array, Series, DataFrame, DataArray, dict, pm.Data or Dask collection
            The inputs. Dates are measured in days.
        y : array-like or str
            The responses, or the name of a column of `x`. Rows where it is missing are left out.
        sigma : float, one per row, str or PerGroup
            The noise's standard deviation, or the name of its column. 0 means exact data.
        solver : str
            "auto" picks the cheapest exact method, and "dense" forces the plain one. The other
            names in `Plan.solver` are accepted where they apply.

        Raises
        ------
        InconsistentDataError
            If no function of the GP passes through noise-free data.
        NotMercerError
            If a kernel is not positive semi-definite on `x`.
        """
        problem = self._problem(x, y, sigma, 0.0, solver)
        require_fixed(problem, "condition")
        problem.require_memory()
        require_pointwise(self._components, problem.rows)
        conditional = Conditional(problem)
        warn_if_coarse(self._components, problem.rows)
        return conditional

    def latent(self, name: str, x: Any, *, dims: Any = None, centered: bool = False) -> Any:
        """F(x) as a tensor in the current model, for any likelihood.

        A basis component adds its weights as ``"<component>_weights"``, and a kernel component
        adds ``"<component>_whitened"``. A basis can be used in several `latent` calls, which
        share its weights; any other second use of a GP in a model raises.

        Parameters
        ----------
        name : str
            The name of the deterministic variable F(x).
        x
            The inputs, as for `condition`.
        dims : str, optional
            The model's dimension for the rows.
        centered : bool
            Sample the scaled weights (``"<component>_coefficients"``) or the values
            (``"<component>_values"``) directly. That can mix better when the data are strong.
        """
        from pgp.model.latent import latent

        return latent(name, self._components, read_inputs(self._components, x), dims, centered)

    def observe(
        self,
        name: str,
        x: Any,
        y: Any,
        sigma: Any = 0.0,
        *,
        offset: Any = 0.0,
        dims: Any = None,
        solver: str = "auto",
    ) -> Any:
        """The observed variable y = F(x) + offset + noise, with F integrated out.

        The sampler sees only the hyperparameters, and `pgp.posterior` recovers F exactly.

        Parameters
        ----------
        name : str
            The variable's name.
        x, y, sigma, solver
            As for `condition`. `sigma` may be a PyMC expression.
        offset : float, one per row, str or tensor
            Added to the mean, as for fixed effects.
        dims : str, optional
            The model's dimension for the rows.

        Warnings
        --------
        On this variable `pm.sample_posterior_predictive` draws a **new function** with the fitted
        hyperparameters, and `pm.compute_log_likelihood` sees one joint observation. For checks of
        the fitted function use `Posterior.posterior_predictive` and `Posterior.leave_one_out`.
        """
        from pgp.model.observed import observe

        return observe(name, self._problem(x, y, sigma, offset, solver), y, dims)

    def plan(self, x: Any, sigma: Any = 1.0, *, solver: str = "auto") -> Plan:
        """Which solver would run on `x`, why, and its cost in time and memory.

        Only the form of `sigma` matters: zero, one value or one per row.
        """
        rows = len(Table.read(x))
        return Plan.of(self._problem(x, np.zeros(rows), sigma, 0.0, solver))

    def _problem(self, x: Any, y: Any, sigma: Any, offset: Any, solver: str) -> Problem:
        if is_lazy(x):
            return reduce_lazy(self._components, x, y, sigma, offset, solver)
        return Problem(
            self._components, Observations.read(self._components, x, y, sigma, offset), solver
        )

    def _single(self, what: str) -> Component:
        if len(self._components) > 1:
            raise AttributeError(f"A sum has no single {what}. Use f.components[name].{what}.")
        return self._components[0]

    def _sections(self) -> list[Section]:
        return [("GP", {component.name: _describe(component) for component in self._components})]


def from_components(components: Sequence[Component]) -> GP:
    """The GP that is the sum of these components."""
    process = object.__new__(GP)
    vars(process)["_components"] = tuple(components)
    return process


def components_of(process: Any) -> tuple[Component, ...]:
    """The components of a GP that the user passed."""
    if not isinstance(process, GP):
        raise InputError(f"A pgp.GP is needed here, not {process!r}.")
    return process._components


def require_fixed(problem: Problem, method: str) -> None:
    """Raise if any hyperparameter, or any function's value, is symbolic."""
    head = problem.rows.take(slice(0, 2))
    found = tensors_in((problem.components, problem.data))
    if len(head) and not found:
        values = [term.covariance(Pairs.diagonal(head)) for term in problem.terms]
        found = tensors_in(
            (*values, *(component.mean_at(head) for component in problem.components))
        )
    if found:
        raise InputError(
            f"{method} needs numbers, and this GP or its sigma involves {describe(found[0])}. Use "
            "observe or latent in a model, sample, and then pgp.posterior."
        )


def _covariance(kernel: Any, basis: Any) -> Kernel:
    if (kernel is None) == (basis is None):
        raise InputError(
            "A GP takes either kernel= or basis=. For both, declare two GPs and add them."
        )
    if isinstance(kernel, Basis):
        raise InputError(f"{kernel!r} is a basis. Pass it as basis=.")
    if isinstance(basis, Kernel) and not isinstance(basis, Basis):
        raise InputError(f"{basis!r} is a kernel. Pass it as kernel=, or use in_weight_space.")
    if kernel is not None:
        return as_kernel(kernel)
    return basis if isinstance(basis, Basis) else Functions(basis)


def _mean_function(mean: Any) -> Function:
    if not type(mean).__module__.startswith("pymc.gp"):
        return Function(mean, "mean function")
    return Function(lambda x: mean(np.asarray(x).reshape(len(x), -1)), "mean function")


def _with_groups(component: Component) -> Component:
    """Tell each `PerGroup` its column, and check that the groups make it a valid kernel."""
    groups, name = component.grouping(), component.name
    varying = [node for node in walk(component.kernel) if isinstance(node, PerGroup)]
    if component.sum_to_zero and (not groups or varying):
        raise InputError(
            f"sum_to_zero needs by= on {name!r}, and the same hyperparameters in every group. "
            "Remove it, or the PerGroup."
        )
    if (varying or (isinstance(component.mean, PerGroup) and not component.mean.by)) and not groups:
        raise InputError(f"{name!r} has a PerGroup hyperparameter but no groups. Give it by=.")
    if any(node.by and not set(node.by) <= set(groups) for node in varying):
        raise InputError(f"A PerGroup of {name!r} must follow its by= columns, {list(groups)}.")

    def fill(node: Any) -> Any:
        return node.replace(by=groups) if isinstance(node, PerGroup) and node.by is None else node

    return rewrite(component, fill)


def _describe(component: Component) -> str:
    parts = [("basis " if component.in_weight_space else "") + repr(component.kernel)]
    if not (isinstance(component.mean, float) and component.mean == 0):
        parts.append(f"mean {describe(component.mean)}")
    if component.by:
        parts.append(f"by {', '.join(map(str, component.by))}")
    return ", ".join(parts + ["summing to zero"] * component.sum_to_zero)
