"""A rung's decision, over run directories that no trainer has touched."""

import multiprocessing
import random

import pytest

from onward.errors import InputError
from onward.search import rungs
from onward.search.sweep import SweepSpec
from support.searches import arrive, waiting_sweep


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("seed", range(3))
def test_the_order_of_arrival_changes_nothing(tmp_path, mode, seed):
    chance = random.Random(seed)
    scores = [chance.choice([None, 1.0, 2.0, 3.0, 4.0]) for _ in range(12)]
    sweep = waiting_sweep(tmp_path / "sweep", 12, mode=mode)
    *early, last = chance.sample(range(12), 12)
    for number in early:
        arrive(sweep.run(f"run_{number}"), scores[number])
        assert rungs.advance(sweep) == ([], False)
    arrive(sweep.run(f"run_{last}"), scores[last])
    finite = [number for number in range(12) if scores[number] is not None]
    best = sorted(finite, key=lambda number: (scores[number] * (1 if mode == "min" else -1), number))[:4]
    assert [run.path.name for run in rungs.advance(sweep).survivors] == [f"run_{n}" for n in sorted(best)]
    assert [each.status for each in sweep.records().values()].count("pruned") == 8


def test_of_many_last_arrivals_at_once_one_decides(tmp_path):
    sweep = waiting_sweep(tmp_path / "sweep", 6)
    context = multiprocessing.get_context("fork")
    together = context.Barrier(6)
    pruned = context.Queue()

    def last(number):
        arrive(sweep.run(f"run_{number}"), float(number))
        together.wait()
        pruned.put(rungs.advance(sweep).pruned)

    processes = [context.Process(target=last, args=(number,)) for number in range(6)]
    for process in processes:
        process.start()
    assert sorted(pruned.get(timeout=60) for _ in processes) == [False] * 5 + [True]
    for process in processes:
        process.join()
    assert [each.trial.passed for each in sweep.records().values()] == [1, 1, 0, 0, 0, 0]


def test_latecomers_are_ranked_among_all_that_reached_the_rung():
    earlier = {"a": rungs.Verdict(2.0, True), "b": rungs.Verdict(3.0, False), "c": rungs.Verdict(4.0, False)}
    settings = {name: name for name in "abcdef"}
    for late, goes_on in [((1.0, 1.5, 5.0), ["d", "e"]), ((3.5, 5.0, 6.0), [])]:
        verdicts = rungs.judge(
            rungs.Rung(earlier, dict(zip("def", late, strict=True))), settings, SweepSpec()
        )
        assert verdicts.keys() == set("def")
        assert [name for name, verdict in verdicts.items() if verdict.goes_on] == goes_on


def test_damaged_decisions_are_named(tmp_path):
    sweep = waiting_sweep(tmp_path / "sweep", 2)
    (sweep.path / "rungs.json").write_text("{")
    with pytest.raises(InputError, match=r"rungs\.json is damaged"):
        rungs.advance(sweep)


def test_a_verdict_is_carried_out_again_on_a_record_that_was_lost(tmp_path):
    sweep = waiting_sweep(tmp_path / "sweep", 3)
    for number in range(3):
        arrive(sweep.run(f"run_{number}"), float(number + 1))
    rungs.advance(sweep)
    for number in range(3):
        (sweep.run(f"run_{number}").path / "run.json").write_text("")
    assert [run.path.name for run in rungs.advance(sweep).survivors] == ["run_0"]
    assert [each.status for each in sweep.records().values()] == ["paused", "pruned", "pruned"]
