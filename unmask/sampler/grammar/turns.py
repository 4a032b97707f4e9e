"""Shares the time that the engine's thread spends on grammars among callers.

The whole batch waits while a grammar makes a mask or reads a token. So each step has an allowance for that, and answers
that do not fit in it sit the step out, which does not change them. A caller that takes more is in debt, and gets that
much less of the next steps.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from time import perf_counter

from unmask.sampler.grammar.constraint import Constraint
from unmask.sampler.grammar.meter import Meter

# A step's allowance is as long as the rest of the last step took, within these bounds.
# A caller that is alone gets the most.
LEAST_SECONDS, MOST_SECONDS = 0.02, 0.1


@dataclass(slots=True)
class _Account:
    debt: float = 0.0  # seconds
    served_at: int = 0  # the last step in which one of its answers ran


class Turns:
    def __init__(self) -> None:
        self.allowance = LEAST_SECONDS  # of the current step
        self._accounts: dict[Hashable, _Account] = {}
        self._step, self._step_began = 0, 0.0

    def choose(self, answers: list[tuple[Hashable, Constraint]], is_alone: bool) -> list[Constraint]:
        """The answers that may run in this step, most deserving first. Each comes with its caller.

        An answer is expected to cost what it did when it last ran.
        """
        by_caller = defaultdict(list)
        for caller, constraint in answers:
            by_caller[caller].append(constraint)
        self._step += 1
        self._accounts = {caller: self._accounts.get(caller) or _Account() for caller in by_caller}
        rest = self._rest_of_step([self._charge(self._accounts[caller], own) for caller, own in by_caller.items()])
        self.allowance = MOST_SECONDS if is_alone else min(max(rest, LEAST_SECONDS), MOST_SECONDS)
        order = sorted(self._accounts.items(), key=lambda item: (item[1].served_at, item[1].debt))
        self._repay()

        chosen, spent = [], 0.0
        for caller, account in order:
            for constraint in by_caller[caller]:
                if spent + account.debt >= self.allowance:
                    break
                chosen.append(constraint)
                spent, account.served_at = spent + constraint.step_seconds, self._step
        return chosen

    def _rest_of_step(self, meters: list[Meter]) -> float:
        """How long the last step took without its grammars, as the CPU time that they would have got in as long."""
        seconds, elapsed = sum(meter.seconds for meter in meters), sum(meter.elapsed for meter in meters)
        began, self._step_began = self._step_began, perf_counter()
        return (self._step_began - began - elapsed) * (seconds / elapsed if elapsed else 1)

    def _charge(self, account: _Account, constraints: list[Constraint]) -> Meter:
        """Moves what the answers' meters show to their caller's debt, and returns their sum."""
        seconds = elapsed = 0.0
        for constraint in constraints:
            if (meter := constraint.meter).seconds:
                constraint.step_seconds = meter.seconds
                seconds, elapsed = seconds + meter.seconds, elapsed + meter.elapsed
                meter.seconds = meter.elapsed = 0.0
        account.debt += seconds
        return Meter(seconds, elapsed)

    def _repay(self) -> None:
        """Takes one allowance off the debts, in equal shares. What a small debt leaves goes to the larger ones."""
        left, accounts = self.allowance, sorted(self._accounts.values(), key=lambda account: account.debt)
        for done, account in enumerate(accounts):
            paid = min(account.debt, left / (len(accounts) - done))
            account.debt, left = account.debt - paid, left - paid
