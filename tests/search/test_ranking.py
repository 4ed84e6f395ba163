"""Which run of a sweep wins, over run directories that no trainer has touched."""

import pytest

from onward.search import ranking, rungs
from support.searches import arrive, ended_sweep, waiting_sweep


def order(sweep):
    return [each.run.path.name for each in ranking.entries_of(ranking.rank(sweep, sweep.records()))]


def groups(sweep):
    found = ranking.rank(sweep, sweep.records())
    return [(each.settings["lr"], len(each.scores), each.mean, each.unfinished) for each in found]


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_the_best_mean_wins_and_not_the_luckiest_seed(tmp_path, mode, sign):
    ends = {0.1: [1.0, 9.0], 0.2: [4.0, 2.0]}
    sweep = ended_sweep(tmp_path / "s", {lr: [sign * v for v in each] for lr, each in ends.items()}, mode)
    assert order(sweep) == ["run_3", "run_2", "run_0", "run_1"]
    assert ranking.winner(sweep.path).run.path == sweep.path / "run_3"


@pytest.mark.parametrize("status", ["failed", "paused", "running"])
def test_a_score_from_part_of_the_way_is_in_no_mean_and_never_wins(tmp_path, status):
    ends = {0.1: [(status, 0.1), (status, 0.2)], 0.2: [(status, 0.5), 3.0], 0.3: [(status, 50.0), 2.0, 3.0]}
    sweep = ended_sweep(tmp_path / "s", ends)
    assert groups(sweep) == [(0.3, 2, 2.5, 1), (0.2, 1, 3.0, 1), (0.1, 0, None, 2)]
    assert order(sweep) == [f"run_{number}" for number in (5, 6, 4, 3, 2, 0, 1)]


def test_a_sweep_without_scores_has_no_winner(tmp_path):
    assert ranking.winner(ended_sweep(tmp_path / "s", {0.1: [None, None]}).path) is None


def test_scores_by_different_metrics_give_no_winner(tmp_path):
    sweep = ended_sweep(tmp_path / "s", {0.1: [1.0], 0.2: [2.0]})
    with sweep.run("run_1").editing() as record:
        record.best["metric"] = "val/error"
    assert ranking.winner(sweep.path) is None


@pytest.mark.parametrize(("has_crashed", "survivors"), [(True, ["run_1"]), (False, ["run_2", "run_3"])])
def test_at_a_rung_a_crashed_seed_is_left_out_and_a_diverged_one_counts(tmp_path, has_crashed, survivors):
    sweep = waiting_sweep(tmp_path / "s", 4, values=lambda number: {"lr": number // 2, "seed": number % 2})
    for number in range(4):
        with sweep.run(f"run_{number}").editing() as record:
            record.trial.setting = str(number // 2)
            record.status = "failed" if has_crashed and number == 0 else record.status
    for number, score in list(enumerate([None, 1.0, 2.0, 2.0]))[has_crashed:]:
        arrive(sweep.run(f"run_{number}"), score)
    assert [run.path.name for run in rungs.advance(sweep).survivors] == survivors
    assert order(sweep)[0] == survivors[0]
