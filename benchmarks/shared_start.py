"""Runs of a twin that begin with the same readings compute that part only once."""

from copy import deepcopy

from orthokeep.twin import Twin


class SharedStart:
    """For so many `periods`, runs with one key must have the same inputs, which is checked."""

    def __init__(self, periods: int) -> None:
        self.periods, self.key = periods, None
        self.steps, self.states = {}, {}

    def twin_class(self, key: object) -> type[Twin]:
        if key != self.key:
            self.key, self.steps, self.states = key, {}, {}
        periods, steps, states = self.periods, self.steps, self.states

        class Replaying(Twin):
            def step(self, period, inputs=()):
                if period > periods:
                    return super().step(period, inputs)
                if period not in steps:
                    steps[period] = inputs, super().step(period, inputs)
                    if period == periods:
                        states.update(
                            {n: deepcopy(one.checkpoint) for n, one in self._nodes.items()}
                        )
                elif period == periods:
                    for name, node in self._nodes.items():
                        node.resume(deepcopy(states[name]))
                assert steps[period][0] == inputs
                return steps[period][1]

        return Replaying
