"""Deciding whether a plan may be carried out."""

from __future__ import annotations

from typing import Any

from torch import nn

from .._core.errors import MismatchError, warn
from .._matching.report import Report
from .._ranks import Ranks
from .planning.arguments import as_argument
from .planning.plan import Plan


class Verdict:
    """The decision on one plan. It raises the error if the plan does not fit, and else makes the report."""

    def __init__(self, plan: Plan, f: Any, *, strict: bool) -> None:
        self._plan, self._strict, self._file = plan, strict, as_argument(f, "f")
        self.report = Report()

    def refuse_unless_it_fits(self, ranks: Ranks) -> None:
        """Collective. Raise all that can be raised, warnings included, while the target is still as it was."""
        plan = self._plan
        with ranks.together(), plan.checkpoint.naming_errors():
            subject = "The model" if isinstance(plan.objects.get(()), nn.Module) else "The target"
            self._refuse_mismatch(f"{subject} was not changed.")
            self.report = Report(extra=plan.extra(self._file))
            for text in plan.warnings:
                warn(text)
            if not any(job.untried for job in plan.modules.values()):
                self._conclude()

    def after_untried_code(self) -> None:
        """Decide again, now that the loading code which could not be rehearsed has run."""
        self._plan.review_untried()
        self._refuse_mismatch("")  # only the rollback can tell what became of the target
        self._conclude()

    def _refuse_mismatch(self, outcome: str) -> None:
        if not self._plan.allows(strict=self._strict):
            refusal = self._plan.report(outcome)
            error = MismatchError(str(refusal), refusal)
            error._is_refusal = bool(outcome)
            raise error

    def _conclude(self) -> None:
        self.report = self._plan.report("What matches was loaded.", self.report.extra)
        if not self.report.ok:
            warn(str(self.report))
