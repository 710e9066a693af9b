"""The adaptive search: which examples get which restarts, and when to stop."""

import numpy as np

from tfadv.evaluation.findings import Findings, Trial
from tfadv.evaluation.plan import PlannedAttack
from tfadv.evaluation.scoring import Scores
from tfadv.evaluation.search.base import WindowSearch
from tfadv.evaluation.search.graded import GradedSearch
from tfadv.evaluation.search.rivals import RivalSearch
from tfadv.evaluation.search.sides import TwoSidedSearch


def search_for(findings: Findings, attack: PlannedAttack, budgets: object = None) -> WindowSearch:
    """A search that suits the task's metric. `budgets` is one budget, or one for each row; by default the full one."""
    graded = TwoSidedSearch if findings.task.two_sided else GradedSearch
    kind = RivalSearch if findings.task.is_right_or_wrong else graded
    return kind(findings, attack, findings.plan.epsilon if budgets is None else budgets)


def run_search(
    findings: Findings, attack: PlannedAttack, rows: np.ndarray, calls: float, calls_for_a_break: float = 0.0
) -> Scores:
    """Searches at the full budget, as a row of the report. An adaptive attack opens with its own first restart."""
    search = search_for(findings, attack)
    search.calls_for_a_break = calls_for_a_break

    def run(rows: np.ndarray) -> Trial:
        if attack.adaptive:
            search.open(rows)
        return search.run(rows, 0 if attack.is_cut else calls)

    found = findings.attack(attack, rows, run=run)
    findings.count("search", "", "late_gain", search.late_gain)
    return found


def try_briefly(findings: Findings, attack: PlannedAttack, rows: np.ndarray, budget: float, steps: int) -> Scores:
    """`Findings.try_attack`, also for an attack that follows tables."""
    if attack.follows_tables:
        return search_for(findings, attack, budget).open(rows, steps).scores
    return findings.try_attack(attack, rows, budget, steps)
