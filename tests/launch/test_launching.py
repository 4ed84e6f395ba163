"""What a refused launch puts back."""

import pytest

from onward.config.composing import Composer
from onward.launch.launching import LaunchTransaction
from onward.run import creation, lifecycle


@pytest.mark.parametrize(("events", "status", "lr"), [([], "paused", 0.1), (["start"], "running", 0.5)])
def test_a_change_is_undone_unless_the_run_has_been_started(tmp_path, events, status, lr):
    composer = Composer()
    first = composer.compose(composer.parse(["lr=0.1"]))
    run = creation.create_run(tmp_path / "run", first.config, status="paused")
    transaction = LaunchTransaction()
    transaction.change(run, composer.compose(composer.parse(["lr=0.5"])))
    with run.editing() as record:
        for event in events:
            lifecycle.apply(record, event)
    transaction.undo()
    assert (run.read().status, run.config()["lr"]) == (status, lr)
