"""A sweep's figure."""

from onward.search import ranking, rungs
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
    drawn = figure.draw(sweep, ranking.rank(sweep, sweep.records()))
    _, curves, by_rate, by_note = drawn.axes
    faint = {line.get_ydata()[0] for line in curves.lines if line.get_alpha() < 0.5}
    assert {1e9, 3.0, 2.6} < faint and not faint & {1.0, 2.0, 2.5}
    assert curves.get_ylim()[1] < 10 and by_rate.get_xscale() == "log"
    assert (0.01, 1.0) in [tuple(line.get_xydata()[0]) for line in by_rate.lines]
    assert by_note.get_xlabel() == "note"


def drawn_for(path, table):
    sweep = decided(path, [1.0 + number for number in range(len(table))], values=table.__getitem__)
    drawn = figure.draw(sweep, ranking.rank(sweep, sweep.records()))
    drawn.draw_without_rendering()
    return drawn


def test_the_legend_fits_however_long_the_settings_are(tmp_path):
    table = [{f"optimizer.weight_decay_{key}": 0.00123 * (1 + n) for key in "abcd"} for n in range(9)]
    drawn = drawn_for(tmp_path / "sweep", table)
    assert drawn.legends[0].get_window_extent().width < drawn.bbox.width


def test_each_keys_axis_suits_its_values(tmp_path):
    table = [{"even": 0.001 + n / 10, "wide": 3.0**n, "few": [0, 1e-5, 1e-4, 0.1][n % 4]} for n in range(12)]
    *_, even, log, few = drawn_for(tmp_path / "sweep", table).axes
    assert (even.get_xscale(), log.get_xscale()) == ("linear", "log")
    labels = few.get_xticklabels()
    assert [each.get_text() for each in labels] == ["0", "1e-05", "0.0001", "0.1"]
    boxes = [each.get_window_extent() for each in labels]
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)
