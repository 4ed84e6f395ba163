"""A sweep's figure."""

from onward.runs import ranking, rungs
from onward.tracking import figure
from support.searches import arrive, waiting_sweep


def decided(path, scores, **options):
    sweep = waiting_sweep(path, len(scores), **options)
    for number, score in enumerate(scores):
        arrive(sweep.run(f"run_{number}"), score)
    rungs.advance(sweep)
    return sweep


def test_pruned_runs_are_fainter_and_one_that_blew_up_flattens_nothing(tmp_path):
    def values(number):
        return {"lr": 10.0**-number, "note": ["$\\nonsense{$", "名"][number % 2]}

    sweep = decided(tmp_path / "sweep", [1e9, 2.0, 1.0, 3.0, None, 2.5, 2.6, 2.7, 2.8], values=values)
    figure.renew(sweep)
    assert sweep.figure.read_bytes().startswith(b"\x89PNG")
    drawn = figure.draw(sweep, ranking.rank(sweep.path, sweep.records(), sweep.plan()))
    _, curves, by_rate, by_note = drawn.axes
    faint = {line.get_ydata()[0] for line in curves.lines if line.get_alpha() < 0.5}
    assert {1e9, 3.0, 2.6} < faint and not faint & {1.0, 2.0, 2.5}
    assert curves.get_ylim()[1] < 10 and by_rate.get_xscale() == "log"
    assert (0.01, 1.0) in [tuple(line.get_xydata()[0]) for line in by_rate.lines]
    assert by_note.get_xlabel() == "note"
