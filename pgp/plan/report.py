"""What `GP.plan` reports."""

from dataclasses import dataclass

from pgp.core.display import Printable, Section
from pgp.core.limits import format_bytes, memory_limit
from pgp.plan.problem import WAYS_OUT, Problem

_OPERATIONS_PER_SECOND = 3e10


@dataclass(frozen=True, repr=False)
class Plan(Printable):
    """Which exact solver would run, why, and roughly what it would cost.

    Attributes
    ----------
    solver : str
        "low_rank", "dense", "blocks", "state_space" or "kronecker".
    reason : str
        The structure that was found.
    rank : int
        The width of the low-rank part.
    flops, seconds : float
        Estimated operations for one logp and gradient, and their time on one core.
    memory : float
        Estimated bytes.
    """

    solver: str
    reason: str
    rank: int
    flops: float
    seconds: float
    memory: float

    @classmethod
    def of(cls, problem: Problem) -> "Plan":
        """The plan for a problem, even one that is too large to run."""
        layout, reasons = problem.cheapest, []
        inside, outside = (
            ", ".join(dict.fromkeys(placed.term.name for placed in side))
            for side in (layout.inside, layout.outside)
        )
        if layout.structure:
            reasons.append(f"{inside}: {layout.structure.reason}")
        if outside:
            how = "joined by Woodbury's identity" if layout.structure else "beside the noise"
            reasons.append(f"{outside}: rank {layout.rank:,}, {how}")
        if outside and problem.compresses(layout) and not problem.shifts_by_row:
            reasons.append("the data are reduced once, so a gradient does not depend on N")
        flops, entries = problem.cost(layout)
        reason = "; ".join(reasons) or "there are no data"
        return cls(
            layout.solver, reason, layout.rank, flops, flops / _OPERATIONS_PER_SECOND, 8 * entries
        )

    def _sections(self) -> list[Section]:
        facts = {
            "why": self.reason,
            "time": f"about {1e3 * self.seconds:,.2g} ms a gradient"
            if self.seconds < 0.1
            else f"about {self.seconds:,.1f} s a gradient",
            "memory": f"about {format_bytes(self.memory)}",
        }
        sections: list[Section] = [(f"Plan: {self.solver} solver (exact)", facts)]
        return sections + (
            [("Too large for the memory limit", [WAYS_OUT])] if self.memory > memory_limit() else []
        )
