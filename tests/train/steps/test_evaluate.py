import pytest

from support.project import mine
from support.training import fit


class Counting:
    """Counts its calls in evaluation, and fails in the second."""

    calls = 0

    def __call__(self, model, batch):
        self.calls += not model.training
        if self.calls == 2:
            raise ZeroDivisionError
        return mine.task(model, batch)

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def test_an_evaluation_that_fails_leaves_no_trace_in_the_task():
    task = Counting()
    with pytest.raises(ZeroDivisionError):
        fit("run", task=task, eval={"check": False})
    assert task.calls == 0
