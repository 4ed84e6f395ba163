"""The bill of runs that are laid out by hand, against sums done by hand."""

import csv
import io
import json
import shutil
import time
from pathlib import Path

import pytest

from onward.cli import scores, status
from onward.cli.arguments import parse
from onward.run import creation, meter
from onward.run.meter import Holding, Meter
from onward.run.record import Attempt
from support import wait_for
from support.pipelines import study

HOUR = 3600


@pytest.fixture
def onward(capfd):
    def call(*words):
        capfd.readouterr()
        {"status": status.status, "table": scores.table}[words[0]](parse(list(map(str, words))))
        out = capfd.readouterr().out
        return json.loads(out) if {"--json", "json"} & set(words) else out

    return call


def hold(path, start, end, gpus="", cpus=1, place="here", cpus_in_place=8):
    holding = Holding(place, list(gpus), cpus, cpus_in_place, start * HOUR)
    with Meter(Path(path), holding, lambda: end * HOUR).running():
        pass


def attempt(started, details=(), **hours):
    seconds = {phase: each * HOUR for phase, each in hours.items()}
    end = (started + hours.get("training", 0)) * HOUR
    return Attempt("a", "here", 1, started * HOUR, end, seconds=seconds, **dict(details))


def make(path, *attempts, status="finished", config=(), **record):
    config = {"seed": 0, **dict(config), "run": {"name": "toy"}}
    return creation.create_run(Path(path), config, status=status, attempts=list(attempts), **record).path


def sweep(count, pruned=(), **hours):
    creation.open_sweep(Path("sweep"), "toy")
    return [
        make(
            f"sweep/run_{n}",
            *(
                attempt(started, starting=0, training=training)
                for started, training in hours.get(f"run_{n}", [])
            ),
            status="pruned" if n in pruned else "finished",
            config={"seed": n},
        )
        for n in range(count)
    ]


def spent(row, unit="gpu_hours"):
    assert row[unit] == pytest.approx(sum(row["bill"][unit].values()))
    return pytest.approx({part: hours for part, hours in row["bill"][unit].items() if abs(hours) > 1e-9})


def test_each_start_is_billed_at_its_own_size_with_the_work_that_a_kill_lost(onward):
    killed = attempt(1, starting=0.5, training=4)
    unbuilt = attempt(7, redone=3)  # the loss is noted on the newest attempt
    last = attempt(11, starting=0.5, training=5, evaluating=1, saving=1)
    run = make("run", killed, unbuilt, last)
    hold(run, 0, 5, "01", 4)
    hold(run, 6, 7, "01", 4)
    hold(run, 10, 20, "0", 1)
    (row,) = onward("status", "run", "--json")
    assert spent(row) == {"starting": 2 + 2 + 1, "training": 2 + 7, "redone": 6, "idle": 2}
    assert (row["gpu_hours"], row["cpu_hours"]) == pytest.approx((22, 34))
    assert onward("table", "run", "--format", "text").splitlines()[-2:] == [
        "22.0 GPU-hours: 41% training, 23% starting, 27% redone, 9% idle.",
        "34.0 CPU-hours: 32% training, 26% starting, 35% redone, 6% idle.",
    ]


def test_a_shared_gpu_and_crowded_cpus_are_counted_once(onward):
    runs = sweep(4)
    hold(runs[0], 0, 4, "0", 8)
    hold(runs[1], 2, 6, "0", 8)
    hold(runs[2], 10, 11, "1", 2)
    hold(runs[3], 0, 4, "0", 8, place="elsewhere")
    rows = onward("status", "sweep", "--json")
    assert [row["gpu_hours"] for row in rows] == pytest.approx([3, 3, 1, 4])
    assert [row["cpu_hours"] for row in rows] == pytest.approx([24, 24, 2, 32])
    assert onward("status", runs[0], "--json")[0]["bill"] == rows[0]["bill"]


def test_the_runs_of_packed_jobs_add_up_to_the_jobs(onward):
    runs = sweep(3, pruned=[1], run_0=[(2, 3), (21, 1)], run_1=[(2, 1)])
    hold("sweep", 0, 6, "01", 8, place="7.0")  # its first hour, before any run, is its own start
    hold(runs[0], 1, 5, "0", place="7.0")
    hold(runs[1], 1, 3, "1", place="7.0")
    hold("sweep", 20, 21, "0", 1, place="7.1")
    hold(runs[0], 20, 22, "0", place="7.1")  # it saved after SLURM's clock had stopped
    hold("sweep", 0, 3, "01", 8, place="8.0")  # found nothing left
    first, second, third = rows = sorted(onward("status", "sweep", "--json"), key=lambda row: row["dir"])
    assert spent(first) == {"starting": 1.5 + 4 / 3, "training": 3.5, "idle": 8 / 3 + 2}
    assert spent(second) == {"starting": 1 + 2 / 3, "pruned": 1, "idle": 4 / 3 + 2}
    assert spent(third) == {"idle": 2}
    assert sum(row["cpu_hours"] for row in rows) == pytest.approx(48 + 1 + 24)
    assert onward("status", runs[1], "--json")[0]["bill"] == second["bill"]
    for words in (["status", "--groups", "--json"], ["table", "--format", "json"]):
        (group,) = onward(*words, "sweep")
        assert spent(group) == {"starting": 4.5, "training": 3.5, "pruned": 1, "idle": 10}
    for words in (["status", "--csv"], ["status", "--groups", "--csv"], ["table", "--format", "csv"]):
        cells = list(csv.DictReader(io.StringIO(onward(*words, "sweep"))))
        sums = [sum(float(row[name]) for row in cells) for name in ("gpu_hours", "gpu_hours pruned")]
        assert sums == pytest.approx([19, 1])
    assert "| 19.0 | 73.0 |" in onward("table", "sweep", "--format", "markdown")
    assert r"gpu\_hours & cpu\_hours" in onward("table", "sweep", "--format", "latex")


def test_a_pipeline_pays_for_its_programs_too(project, onward):
    path = study(project / "study").path
    hold(path / "warm", 0, 2, "0")
    hold(path / "tune/run_0", 0, 2, "0")
    hold(path / "prepare", 2, 5)
    hold(path / "score", 5, 6, "0")
    rows = {row["stage"]: row for row in onward("status", path, "--stages", "--json")}
    assert [rows[name]["gpu_hours"] for name in ("warm", "tune", "prepare", "score")] == [1, 1, 0, 1]
    assert spent(rows["prepare"], "cpu_hours") == {"programs": 3}
    total = "8.00 CPU-hours: 50% starting, 50% programs."
    assert total in onward("table", path).splitlines()
    assert total in project.onward("status", str(path)).out.splitlines()


def test_an_attempt_that_nothing_metered_is_billed_by_its_record(onward):
    on_slurm = {"launcher": {"kind": "slurm", "nodes": 2, "gpus": "a100:4", "ranks": 2, "cpus": 3}}
    make("runs/a", attempt(1, {"slurm_job": "7", "ranks": 4}, starting=1, training=2), config=on_slurm)
    script = make("runs/b", attempt(5, {"device": "cuda:0", "ranks": 2}, starting=1, training=2), threads=4)
    hold(script, 0, 1)  # an earlier start, which failed
    first, second = onward("status", "runs", "--json")
    assert (spent(first), first["cpu_hours"]) == ({"starting": 8, "training": 16}, 36)
    assert (spent(second), second["cpu_hours"]) == ({"starting": 2, "training": 4}, 25)


def test_a_run_of_a_release_has_a_bill(onward):
    shutil.copytree(Path(__file__).parents[1] / "cli/release_1/ddp", "run", symlinks=True)
    record = json.loads(Path("run/run.json").read_text())
    (old,) = record["attempts"]
    seconds = old["heartbeat"] - old["started"] + old["seconds"]["starting"]
    (row,) = onward("status", "run", "--json")
    assert row["cpu_hours"] * HOUR == pytest.approx(2 * record["threads"] * seconds, rel=0.01)


def test_a_holding_is_on_the_disk_while_it_lasts_and_a_damaged_one_hides_no_other(caplog):
    began = time.time()
    with Meter(Path(), Holding("here", [], 1, 1, began)).running():
        wait_for(lambda: any(each.end > began + 0.4 for each in meter.read(Path())))
    Path(meter.FOLDER, "other").write_text("{")
    assert len(meter.read(Path())) == 1 and "other is damaged" in caplog.text


def test_a_deleted_run_is_not_made_again_for_its_bill():
    hold("gone", 0, 1)
    assert not Path("gone").exists()
