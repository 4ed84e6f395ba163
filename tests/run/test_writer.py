import pytest

from onward.errors import RunError
from onward.run import writer


@pytest.fixture
def owner(run):
    owner = writer.Writer(run)
    yield owner
    owner.release()


def statuses(run):
    record = run.read()
    return record.status, [attempt.status for attempt in record.attempts]


def test_each_attempt_starts_at_the_checkpoint_and_keeps_how_it_ended(run, owner, save):
    owner.begin(owner.starting_point(), trained=0, starting=1)
    assert statuses(run) == ("running", ["running"])
    with pytest.raises(writer.BusyError):
        writer.Writer(run)
    save(4)
    owner.end("paused", 15)
    owner.begin(owner.starting_point(), trained=0, starting=1)
    owner.end("finished")
    assert statuses(run) == ("finished", ["paused", "finished"])
    assert [(each.start_step, each.signal) for each in run.read().attempts] == [(0, 15), (4, None)]


def test_a_writer_that_was_replaced_changes_nothing(run, owner):
    owner.begin(None, trained=0, starting=1)
    with run.editing() as record:
        record.attempts.append(writer.new_attempt(0))
    with pytest.raises(writer.DisownedError):
        owner.end("finished")
    assert run.read() == record


def test_a_run_whose_checkpoints_are_gone_does_not_start_again_from_nothing(run, owner):
    with run.editing() as record:
        record.checkpoint_step = 4
    with pytest.raises(RunError, match="saved step 4"):
        owner.starting_point()


@pytest.mark.parametrize("began", [False, True])
def test_the_first_failure_is_the_one_recorded(run, owner, began):
    if began:
        owner.begin(None, trained=0, starting=1)
    assert writer.record_failure(run, "first") and not writer.record_failure(run, "second")
    assert (statuses(run), run.read().attempts[0].error) == (("failed", ["failed"]), "first")


def test_a_writer_that_comes_just_after_the_finish_is_turned_away(run, owner):
    owner.begin(None, trained=0, starting=1)
    owner.end("finished")
    owner.release()
    with pytest.raises(writer.BusyError, match="has just finished"):
        writer.Writer(run)
    assert not run.writer_lock.is_held()
