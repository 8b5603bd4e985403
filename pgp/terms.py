"""Named components, and the additive terms that the solvers see."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pgp.bases import Basis, Indicator
from pgp.core.arrays import Array, Value, add_at, distinct_rows, is_tensor, row_products, shape_of
from pgp.core.tree import Node, walk
from pgp.errors import InputError
from pgp.inputs import Key, On, Pairs, Rows
from pgp.inputs.rows import Recording
from pgp.kernels import Constant, Coregion, Custom, Kernel
from pgp.parameters.functions import Function
from pgp.parameters.values import PerGroup, per_row

INDEPENDENT, ZERO_SUM, AVERAGE = "independent", "zero sum", "average"


class Component(Node):
    """One named GP: a kernel or basis, a mean, and the columns that split it into groups."""

    name: str
    kernel: Kernel
    mean: Any
    by: On
    sum_to_zero: bool

    @property
    def in_weight_space(self) -> bool:
        """Whether it was declared as a basis."""
        return isinstance(self.kernel, Basis)

    def label_columns(self) -> tuple[Key, ...]:
        """The columns that are declared to hold labels, and so are not inputs by default."""
        named = [node.on for node in walk(self.kernel) if isinstance(node, Indicator | Coregion)]
        named += [node.by for node in walk(self) if isinstance(node, PerGroup)]
        return tuple(key for keys in (self.by, *named) for key in keys or ())

    def grouping(self) -> tuple[Key, ...]:
        """The columns that split it into groups. An `Indicator` is a constant for each group."""
        indicator = self._indicator()
        return (self.by or ()) + ((indicator.on or (0,)) if indicator else ())

    def _indicator(self) -> Indicator | None:
        inner = getattr(self.kernel, "inner", self.kernel)
        return inner if isinstance(inner, Indicator) else None

    def terms(self, rows: Rows) -> list["Term"]:
        """Independent terms that add up to the component."""
        kernel, by = self.kernel, self.by or ()
        if indicator := self._indicator():
            kernel, by = Constant(indicator.sd), by + rows.keys(indicator.on)
        return [
            Term(
                name=self.name,
                kernel=part,
                by=rows.keys(by) if by else (),
                coupling=ZERO_SUM if self.sum_to_zero else INDEPENDENT,
                is_basis=self.in_weight_space,
                varies_by_group=any(isinstance(node, PerGroup) for node in walk(part)),
                is_custom=not part.finite and any(isinstance(n, Custom) for n in walk(part)),
                token=object(),
            )
            for part in ((kernel,) if self.in_weight_space else kernel.addends())
        ]

    def mean_at(self, rows: Rows) -> Value:
        """The prior mean, or its derivative: a scalar or one value a row."""
        if not isinstance(self.mean, Function):
            return per_row(self.mean, rows) if rows.wrt is None else 0.0
        on = rows.remember(("mean inputs", self.name), lambda: self._inputs(rows))
        if rows.wrt is None:
            return self.mean.vector(rows, on)
        return self.mean.slopes(rows, on, rows.wrt)[:, 0]

    def _inputs(self, rows: Rows) -> On:
        """The mean receives the columns that the kernel or basis reads as numbers."""
        read = [key for term in self.terms(rows) for key in term.reads(rows).numeric]
        if read:
            return tuple(dict.fromkeys(read))
        return () if self._indicator() else self.kernel.on


@dataclass(frozen=True)
class Reads:
    """The columns that a term reads as numbers, and the sets of columns it reads as labels."""

    numeric: tuple[Key, ...]
    labelled: tuple[tuple[Key, ...], ...]


class Term(Node):
    """A kernel with its grouping. `token` identifies it across posterior draws.

    With `ZERO_SUM` the G groups are centred: the covariance is k (δ − 1/G). That is an
    `INDEPENDENT` term less an `AVERAGE` term, k / G. With several `by` columns, the groups are
    centred within each level of the columns before the last.
    """

    name: str
    kernel: Kernel
    by: tuple[Key, ...]
    coupling: str
    is_basis: bool
    varies_by_group: bool
    is_custom: bool
    """Whether the formula is the user's, and so may be no Mercer kernel."""
    token: object

    @property
    def scope(self) -> tuple[Key, ...]:
        """The grouping across which the term is independent."""
        return self.by if self.coupling == INDEPENDENT else self.by[:-1]

    @property
    def centred(self) -> bool:
        """Whether the groups sum to zero."""
        return self.coupling == ZERO_SUM

    def independent(self) -> "Term":
        """The term without its constraint."""
        return self.replace(coupling=INDEPENDENT)

    def average(self) -> "Term":
        """What the constraint takes away from `independent`."""
        return self.replace(coupling=AVERAGE, token=(self.token, AVERAGE))

    def reads(self, rows: Rows) -> Reads:
        """Which columns the kernel reads."""
        recording = Recording(rows.take(slice(0, 2)))
        self.kernel.covariance(Pairs.diagonal(recording))
        return Reads(tuple(recording.numeric), tuple(recording.labelled))

    def coordinates(self, rows: Rows) -> list[Array]:
        """Columns that are equal in two rows of one group only if the term is."""
        reads = self.reads(rows)
        labels = [rows.groups(by).codes for by in reads.labelled]
        flags = [rows.differentiated] if np.ndim(rows.differentiated) else []
        return [*labels, *(rows.numbers(key) for key in reads.numeric), *flags]

    def membership(self, rows: Rows) -> list[Array]:
        """The code of each row's group, if the term has groups."""
        if self.coupling == AVERAGE:
            return [self.families(rows)[0]]
        return [rows.groups(self.by).codes] if self.by else []

    def cells(self, rows: Rows) -> tuple[Array, Array]:
        """A row for each point at which the term has a value of its own, and each row's point."""
        return distinct_rows(self.membership(rows) + self.coordinates(rows), len(rows))

    def families(self, rows: Rows) -> tuple[Array, Array]:
        """The set of centred groups that each row's is in (−1 if new), and 1 / its size."""
        groups = rows.groups(self.by)
        of_level = np.append(family_codes(groups.levels), -1)
        family = of_level[np.minimum(groups.codes, len(groups.levels))]
        return family, np.append(1 / np.bincount(of_level[:-1]), 0.0)[family]

    def covariance(self, pairs: Pairs) -> Value:
        """The covariance between the term's values, or derivatives, at each pair."""
        wrt = pairs.left.wrt if pairs.left.wrt is not None else pairs.right.wrt
        if wrt is None:
            values = self.kernel.covariance(pairs)
        else:
            jet = self.kernel.jet(pairs, wrt)
            a, b = pairs.spread(*(np.broadcast_to(s.differentiated, len(s)) for s in pairs.sides))
            values = np.where(a, np.where(b, jet.both, jet.left), np.where(b, jet.right, jet.value))
        if not self.by:
            return values
        weight = self._group_weight(pairs)
        return values if is_tensor(values) and (weight == 1).all() else values * weight

    def features(self, rows: Rows) -> Value:
        """A finite kernel's features, or their derivatives, before scaling and grouping.

        Scales that differ by group cannot be kept apart, so they are included here.
        """
        values = self.kernel.features(rows)
        if rows.wrt is not None:
            flags = np.broadcast_to(rows.differentiated, len(rows))[:, None]
            values = np.where(flags, self.kernel.slopes(rows, rows.wrt), values)
        return values * self.kernel.scale(rows) if self.varies_by_group else values

    def scale(self, rows: Rows) -> Value:
        """The (K,) scales that go with `features`."""
        head = rows.chunk(slice(0, 2))
        scale = self.kernel.scale(head)
        return np.ones(shape_of(scale)[-1]) if self.varies_by_group else scale

    def group_weights(self, rows: Rows) -> Array:
        """(N, G) weights on independent copies of the kernel. Rows of new groups get zeros."""
        if not self.by:
            return np.ones((len(rows), 1))
        groups = rows.groups(self.by)
        own = (groups.codes[:, None] == np.arange(len(groups.levels))).astype(float)
        if self.coupling == INDEPENDENT:
            return own
        (family, share), codes = self.families(rows), family_codes(groups.levels)
        if self.coupling == AVERAGE:
            return (family[:, None] == np.arange(codes.max(initial=-1) + 1)) * np.sqrt(share)[
                :, None
            ]
        return own - (family[:, None] == codes) * share[:, None]

    def centre(self, values: Value, rows: Rows) -> Value:
        """Values with a row for each known group, less their averages if they sum to zero."""
        if self.coupling != ZERO_SUM or not len(rows.groups(self.by).levels):
            return values
        codes = family_codes(rows.groups(self.by).levels)
        sizes = np.bincount(codes).reshape(-1, *[1] * (values.ndim - 1))
        return values - (add_at(codes, values, len(sizes)) / sizes)[codes]

    def design(self, rows: Rows) -> Value:
        """(N, G K) features, with K columns for each known group."""
        features = self.features(rows)
        return row_products(self.group_weights(rows), features) if self.by else features

    def copies(self, rows: Rows) -> int:
        """The G of `design`."""
        head = rows.chunk(slice(0, 1))
        return rows.remember(
            ("copies", self.by, self.coupling), lambda: self.group_weights(head).shape[1]
        )

    def design_scale(self, rows: Rows) -> Value:
        """The (G K,) scales that go with `design`."""
        scale = self.scale(rows)
        return row_products(np.ones(self.copies(rows)), scale) if self.by else scale

    def _group_weight(self, pairs: Pairs) -> Array:
        same = np.equal(*pairs.spread(*(side.groups(self.by).codes for side in pairs.sides)))
        if self.coupling == INDEPENDENT:
            return same
        (family, share), (other, _) = map(self.families, pairs.sides)
        average = np.equal(*pairs.spread(family, other)) * share[pairs.i]
        return average if self.coupling == AVERAGE else same - average


def family_codes(levels: Any) -> Array:
    """For each group, a code for its labels in all `by` columns but the last."""
    if levels.nlevels == 1:
        return np.zeros(len(levels), dtype=np.intp)
    return levels.droplevel(-1).factorize()[0]


def total_covariance(terms: Sequence[Term], pairs: Pairs) -> Value:
    """The sum of the terms' covariances."""
    values = [term.covariance(pairs) for term in terms]
    return sum(values[1:], values[0]) if values else np.zeros(pairs.shape)


def total_mean(components: Sequence[Component], rows: Rows) -> Value:
    """The sum of the components' means."""
    return sum((component.mean_at(rows) for component in components), 0.0)


type Selection = str | Sequence[str] | None


def select(components: Sequence[Component], selection: Selection) -> list[str]:
    """The names that `selection` stands for, in the order of declaration."""
    names = [component.name for component in components]
    if selection is None or selection == "total":
        return names
    wanted = [selection] if isinstance(selection, str) else list(selection)
    if not wanted or not set(wanted) <= set(names):
        raise InputError(f"component={selection!r} is not among this GP's. Choose from {names}.")
    return [name for name in names if name in wanted]
