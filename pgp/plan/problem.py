"""Chooses how to split the covariance, exactly, into a structured part plus low rank."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pgp.core.arrays import Array, Value, is_tensor, ndim
from pgp.core.limits import CHUNK_ENTRIES, memory_limit, require_memory
from pgp.errors import InputError
from pgp.inputs import Key, Rows
from pgp.plan.observations import Observations
from pgp.solvers.base import Structure
from pgp.solvers.blocks import Blocks
from pgp.solvers.dense import Dense
from pgp.solvers.kronecker import Kronecker
from pgp.solvers.low_rank import Part, Statistics, accumulate, designs
from pgp.solvers.state_space import StateSpace, chain_of
from pgp.terms import Component, Term

SOLVERS = ("auto", "dense", "low_rank", "blocks", "state_space", "kronecker")
_NARROW = 300
WAYS_OUT = (
    "Ways out: approximate the kernels with f.in_weight_space(domain), or bases.RandomFourier or "
    "bases.Nystrom; use Matérn kernels on one column, a complete grid, or independent groups "
    "(by=), which are exact and fast; or use fewer points."
)


@dataclass(frozen=True)
class Placed:
    """A declared term, or one half of a split one, as a solver sees it."""

    index: int
    term: Term

    def bound(self, declared: Sequence[Term]) -> Term:
        """The same, with the hyperparameters of `declared`."""
        return self.term.replace(kernel=declared[self.index].kernel)


@dataclass(frozen=True)
class Layout:
    """The terms `inside` a structure, and those `outside` it with their low-rank parts."""

    structure: Structure | None
    inside: tuple[Placed, ...]
    outside: tuple[Placed, ...] = ()
    parts: tuple[Part, ...] = ()

    @property
    def solver(self) -> str:
        """The name of the structure."""
        return self.structure.name if self.structure else "low_rank"

    @property
    def rank(self) -> int:
        """The width of the low-rank part."""
        return sum(part.width for part in self.parts)

    @property
    def holds_features(self) -> bool:
        """Whether a finite-rank term is inside, where large features can swamp the noise."""
        return any(placed.term.kernel.finite for placed in self.inside)


@dataclass
class Problem:
    """Components, their data, and the layout that solves them. Hyperparameters may be symbolic."""

    components: tuple[Component, ...]
    data: Observations
    solver: str = "auto"
    summary: Statistics | None = None
    """For data that are not in memory: their statistics. `data` then holds only a sample."""

    def __post_init__(self) -> None:
        if self.solver not in SOLVERS:
            raise InputError(f"solver={self.solver!r} is unknown. Choose one of {list(SOLVERS)}.")
        self.rows = self.data.table
        self.terms = tuple(term for c in self.components for term in c.terms(self.rows))
        self.exact, self._parts = self.data.exact(), dict[object, Part]()
        self._alternatives: dict[str, Layout | None] = {}

    @property
    def size(self) -> int:
        """The number of observations."""
        return self.summary.rows if self.summary else len(self.rows)

    @cached_property
    def layout(self) -> Layout:
        """The cheapest layout that fits in memory, or the one that `solver` names."""
        self.require_memory()
        return self.cheapest

    def require_memory(self) -> None:
        """Raise if no layout fits in memory."""
        what = f"Solving {self.size:,} points with the {self.cheapest.solver} solver"
        require_memory(self.cost(self.cheapest)[1], what, WAYS_OUT)

    @cached_property
    def cheapest(self) -> Layout:
        """Like `layout`, but where none fits in memory, the one that comes closest."""
        if not len(self.rows):
            return Layout(None, tuple(Placed(k, term) for k, term in enumerate(self.terms)))
        if self.solver == "dense":
            return self._plain()
        layout = self._best([o for o in self._options() if self.solver in ("auto", o.solver)])
        if layout is None:
            raise InputError(
                f"The {self.solver} solver does not apply to this GP and these data. Use "
                "solver='auto', and see f.plan(x) for what it picks."
            )
        return layout

    def has_layout(self) -> bool:
        """Whether the solver that was asked for applies."""
        return self.solver in ("auto", "dense") or any(
            o.solver == self.solver for o in self._options()
        )

    def alternative(self, kind: str) -> Layout | None:
        """A more careful layout, if one fits: "plain", or "features" with finite terms outside."""
        if kind not in self._alternatives:
            options = [self._plain()] if kind == "plain" else self._options()
            best = self._best([o for o in options if kind == "plain" or not o.holds_features])
            fits = best is not None and 8 * self.cost(best)[1] <= memory_limit()
            self._alternatives[kind] = best if fits else None
        return self._alternatives[kind]

    def cost(self, layout: Layout) -> tuple[float, float]:
        """Floating-point operations for a gradient, and the numbers held at once."""
        n, k = float(len(self.rows)), float(layout.rank)
        flops, entries = layout.structure.cost(int(k) + 1) if layout.structure else (0.0, 0.0)
        if not all(part.finite and part.sign > 0 for part in layout.parts):
            flops += 8 * k**3 + 200 * k**2 + 1e5
        flops, entries = flops + 2 * k**3, entries + 8 * k**2
        if self.compresses(
            layout
        ):  # the one pass over the data is shared by some thousand gradients
            return flops + n * k**2 / 1000, entries + min(4 * n * k, 8 * CHUNK_ENTRIES)
        return flops + n * (3 * k**2 + 40 * k + 20), entries + 5 * n * k

    def compresses(self, layout: Layout) -> bool:
        """Whether the layout needs the data only through K × K statistics."""
        fixed = all(part.fixed for part in layout.parts) and self._precisions is not None
        return layout.structure is None and fixed

    @cached_property
    def _precisions(self) -> Array | None:
        return self.data.precisions()

    @cached_property
    def _shifts(self) -> list[Value]:
        return shifts(self.components, self.data)

    @property
    def shifts_by_row(self) -> bool:
        """Whether the means or the offset move rows by different unknown amounts."""
        return any(is_tensor(shift) and ndim(shift) for shift in self._shifts)

    def scalar_shift(self, components: Sequence[Component], data: Observations) -> Value:
        """The sum of those means and offset that are scalars, with the given values."""
        declared = [*(component.mean for component in components), data.offset]
        return sum(
            (v for v, shift in zip(declared, self._shifts, strict=True) if not ndim(shift)), 0.0
        )

    def statistics(self, layout: Layout, y: Array | None = None) -> Statistics:
        """The statistics of y, or of other responses, less the fixed per-row shifts."""
        if self.summary:
            return self.summary
        if y is None:
            return self.rows.remember(
                ("statistics", layout), lambda: self.statistics(layout, self.data.y)
            )
        y = y - sum(shift for shift in self._shifts if ndim(shift))
        sd, terms = self.relative_sd(), [placed.term for placed in layout.outside]
        blocks = (
            np.column_stack([design, np.ones(len(design)), y[rows]]) / sd[rows, None]
            for rows, design in designs(layout.parts, terms, len(y))
        )
        return Statistics(accumulate(blocks), len(y), float(2 * np.log(sd).sum()))

    def relative_sd(self) -> Array:
        """The fixed per-row part of the noise sd: ones, where one scalar gives all of it."""
        sd = self.data.noise_sd()
        return sd if ndim(sd) and not self.exact.any() else np.broadcast_to(1.0, len(self.rows))

    def _best(self, options: Sequence[Layout]) -> Layout | None:
        def rank(layout: Layout) -> tuple[float, float]:
            flops, entries = self.cost(layout)
            # Features inside a structure lose digits, so they go there only for a real saving.
            handicap = 3 * flops + 1e6 if layout.holds_features else 0
            handicap += layout.structure.reluctance if layout.structure else 0
            return max(8 * entries, memory_limit()), flops + handicap

        return min(options, key=rank, default=None)

    def _plain(self) -> Layout:
        return Layout(
            Dense(self.terms, self.rows), tuple(map(Placed, range(len(self.terms)), self.terms))
        )

    def _options(self) -> Iterator[Layout]:
        placed = [Placed(k, term) for k, term in enumerate(self.terms)]
        features_only = all(term.kernel.finite for term in self.terms)
        if not self.exact.any() or (features_only and self.exact.all()):
            layout = self._complete(None, [])
            if layout and (not self.exact.any() or self.compresses(layout)):
                yield layout
                narrow = layout.rank <= _NARROW or not any(term.by for term in self.terms)
                settled = self.exact.any() or (narrow and layout.rank < len(self.rows))
                if self.solver == "low_rank" or (
                    self.solver == "auto" and features_only and settled
                ):
                    return  # looking further would sort all the rows for nothing
        for structure, inside in structures(placed, self.rows, self._precisions):
            layout = self._complete(structure, inside)
            if layout:
                yield layout

    def _complete(self, structure: Structure | None, inside: Sequence[Placed]) -> Layout | None:
        """The layout with everything else outside, which takes noise in every row."""
        held = {placed.index: placed.term for placed in inside}
        outside = [
            Placed(k, term.average() if k in held else term)
            for k, term in enumerate(self.terms)
            if k not in held or held[k].coupling != term.coupling
        ]
        if outside and structure and self.exact.any():
            return None
        for placed in outside:
            if placed.term.token not in self._parts:
                self._parts[placed.term.token] = Part(placed.term, self.rows)
        parts = tuple(self._parts[placed.term.token] for placed in outside)
        return Layout(structure, tuple(inside), tuple(outside), parts)


def shifts(components: Sequence[Component], data: Observations) -> list[Value]:
    """Each component's mean and the offset: scalars, or one value a row."""
    return [*(component.mean_at(data.table) for component in components), data.offsets()]


def structures(
    placed: Sequence[Placed], rows: Rows, precisions: Array | None
) -> Iterator[tuple[Structure, list[Placed]]]:
    """Each structure that some of the terms have, with those terms."""
    chains: dict[tuple[tuple[Key, ...], Key], list[Placed]] = {}
    for entry in map(_independent, placed):
        if chain := chain_of(entry.term, rows):
            chains.setdefault(chain, []).append(entry)
        if grid := Kronecker.find(entry.term, rows, precisions):
            yield grid, [entry]
    for (by, key), members in chains.items():
        yield StateSpace([member.term for member in members], rows, by, key), members
    groupings = [by for entry in placed for by in (entry.term.by, entry.term.scope) if by]
    for by in dict.fromkeys([(), *groupings]):
        members = [
            entry if _nested(rows, entry.term.scope, by) else _independent(entry)
            for entry in placed
            if _nested(rows, entry.term.by, by)
        ]
        kernels = [member for member in members if not member.term.kernel.finite]
        for chosen in (members, kernels) if 0 < len(kernels) < len(members) else (members,):
            terms = [member.term for member in chosen]
            yield (Blocks(terms, rows, by, precisions) if by else Dense(terms, rows)), chosen


def _independent(entry: Placed) -> Placed:
    return Placed(entry.index, entry.term.independent())


def _nested(rows: Rows, fine: tuple[Key, ...], coarse: tuple[Key, ...]) -> bool:
    """Whether each group of `fine` lies within one group of `coarse`."""
    if set(coarse) <= set(fine) or not fine:
        return set(coarse) <= set(fine)
    inner, outer = rows.groups(fine), rows.groups(coarse)
    parent = np.zeros(len(inner.levels), dtype=np.intp)
    parent[inner.codes] = outer.codes
    return bool((parent[inner.codes] == outer.codes).all())
