"""Whether a majority of several samples is worth its calls."""

from shotsmith.optimizers.problem import Problem
from shotsmith.optimizers.scorer import Scorer
from shotsmith.programs.plan import Plan, Votes

_SHARE = 0.3  # of the search's checks
_ROWS = (8, 60)  # the fewest that say anything, and the most that are worth their calls


def checks_to_try(votes: int, checks: float, rows: int) -> int:
    """What a trial takes of a search's checks, counting each sample as one. 0 if they are too few."""
    count = int(min(_SHARE * checks / (votes + 1), _ROWS[1], rows))
    return count * (votes + 1) if count >= _ROWS[0] else 0


def with_votes_if_ahead(plan: Plan, votes: int, checks: int, problem: Problem, evaluate: Scorer) -> Plan:
    """Tried on rows that did not choose the plan, where there are any, since on the others it was lucky."""
    if plan.heads or checks <= votes:
        reason = "a head needs only one reply" if plan.heads else "the budget or the rows are too few to test them"
        problem.notes.append(f"Votes were not tried: {reason}.")
        return plan
    seen, voting = evaluate.scores(plan, problem.validation), plan.replace(votes=Votes(n=votes))
    rows = sorted(problem.validation, key=lambda row: row.key in seen)[: checks // (votes + 1)]
    alone, together = (evaluate([(each, row) for row in rows]).scores for each in (plan, voting))
    lead = round(float((together - alone).mean()), 8)
    problem.details["votes"] = {"samples": votes, "lead": lead, "rows": len(rows), "kept": lead > 0}
    return voting if lead > 0 else plan
