"""Deciding whether a plan may be carried out."""

from __future__ import annotations

from typing import Any

from torch import nn

from .._core.errors import CheckpointError, MismatchError, warn
from .._matching.report import Report
from .._ranks import Ranks
from .planning.arguments import as_argument
from .planning.plan import Plan
from .planning.report_text import about_settings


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
            if not plan.has_examples and not any(job.untried for job in plan.modules.values()):
                self._conclude()

    def after_untried_code(self) -> None:
        """Decide again, now that the loading code which could not be rehearsed has run."""
        self._plan.review_untried()
        self._refuse_mismatch("")  # only the rollback can tell what became of the target
        if not self._plan.has_examples:
            self._conclude()

    def check_outputs(self, ranks: Ranks) -> None:
        """Collective. After the load, run the checkpoint's examples, and raise if a module computes something else."""
        plan = self._plan
        # A rank without an example takes part too, as another may have one.
        with ranks.together(slow=True), plan.checkpoint.naming_errors():
            if not plan.has_examples:
                return
            try:
                plan.check_outputs(is_loaded=True)
                if self._strict and any(job.comparison.computes_otherwise for job in plan.modules.values()):
                    report = plan.report("The checkpoint has been loaded.", self.report.extra)
                    raise MismatchError(str(report), report)
                self._conclude()
            except CheckpointError as error:
                error.target_changed = True
                raise

    def _refuse_mismatch(self, outcome: str) -> None:
        if not self._plan.allows(strict=self._strict):
            raise _refusal(self._plan.report(outcome), says_outcome=bool(outcome))

    def _conclude(self) -> None:
        self.report = self._plan.report("What matches was loaded.", self.report.extra, is_loaded=True)
        if not self.report.ok:
            warn(str(self.report))
        elif self.report.changed:
            warn(about_settings(self._plan.checkpoint.label, self.report.changed))


def _refusal(report: Report, *, says_outcome: bool) -> MismatchError:
    """The error is made here, as a frame that holds it and raises it would keep the file's tensors in a cycle."""
    error = MismatchError(str(report), report)
    error._is_refusal = says_outcome
    return error
