"""Whole pipelines in real processes on this machine, against the same commands typed one after another."""

import json
import shlex
import signal
import subprocess

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

TRAIN = "train -m experiment=gated launcher.check_data=false"
STUDY = {
    "pre": f"{TRAIN} lr=1e-5,0.01 search.rungs=[10] search.reduction=2",
    "tune": f"{TRAIN} init.path=${{stage:pre}} seed=1,2 launcher.max_parallel=1 hooks.gate.steps=[6]",
    "rows": "predict ${stage:tune} ${stage:rows}/rows.jsonl",
    "model": "export ${stage:tune} ${stage:model}/model.safetensors",
    "score": "run cp ${stage:rows}/rows.jsonl ${stage:score}/copy.jsonl",
}
WAIT = """run sh -c 'touch "gates/$0"; while [ -e "gates/$0" ]; do sleep 0.05; done'"""


def write(project, **stages):
    (project.path / "conf/pipeline").mkdir()
    (project.path / "conf/pipeline/study.yaml").write_text(json.dumps(stages))


def stages(project):
    return {
        row["stage"]: row["status"]
        for row in json.loads(project.onward("status", "out", "--stages", "--json"))
    }


@pytest.mark.exhaustive
def test_a_study_that_is_killed_and_resumed_has_the_bits_of_the_typed_commands(gated):
    write(gated, **STUDY)
    driver = gated.start("pipeline", "study", "run.dir=out")
    gated.at_gate(6, seed=1)
    driver.kill()
    gated.until(lambda: not gated.processes())
    assert list(stages(gated).values()) == ["finished", "lost", "waiting", "waiting", "waiting"]
    assert "waits for tune" in gated.onward("resume", "out/rows", code=2)
    (gated.path / "gates/2_6_0.json").touch()
    assert "5 finished" in gated.onward("resume", "out")

    for name, line in STUDY.items():
        (gated.path / "typed" / name).mkdir(parents=True)
        kind, *words = shlex.split(line.replace("${stage:", "typed/").replace("}", ""))
        if kind == "run":
            subprocess.run(words, cwd=gated.path, check=True)
        else:
            gated.onward(kind, *words, *[f"run.dir=typed/{name}"] * (kind == "train"))
    for run in ("pre/run_1", "tune/run_0", "tune/run_1"):
        assert gated.result(f"out/{run}") == gated.result(f"typed/{run}")
    for file in ("rows/rows.jsonl", "model/model.safetensors", "score/copy.jsonl"):
        assert (gated.path / "out" / file).read_bytes() == (gated.path / "typed" / file).read_bytes()


@pytest.mark.parametrize("launcher", ["local", "toy"])
def test_stages_run_side_by_side_and_are_stopped_and_resumed_singly_or_together(gated, launcher):
    write(gated, a=f"{WAIT} a", b=f"{WAIT} b", c="run touch ${stage:a}/c", d="run touch ${stage:b}/d")
    gates = [gated.path / "gates" / name for name in "ab"]
    waiting = gated.start("pipeline", "study", "run.dir=out", f"launcher={launcher}", "launcher.wait=true")
    gated.until(lambda: all(gate.exists() for gate in gates))
    gated.onward("stop", "out/a")
    assert stages(gated) == {"a": "paused", "b": "running", "c": "waiting", "d": "waiting"}
    gated.onward("stop", "out")
    gated.finish(waiting, 143)
    gated.until(lambda: not gated.processes())
    for gate, after in zip(gates, ("out/a", "out"), strict=True):
        gate.unlink()
        waiting = gated.start("resume", after)
        gated.until(gate.exists)
        gate.unlink()
        gated.finish(waiting)
        assert (gated.path / "out/a/c").exists() == (after == "out")
    assert set(stages(gated).values()) == {"finished"}


def test_ctrl_c_pauses_a_program_which_has_the_variables_of_the_shell(gated):
    write(gated, a="run sh -c 'echo ${RANK-no} ${OMP_NUM_THREADS-no}'", b=f"{WAIT} b ${{stage:a}}")
    driver = gated.start("pipeline", "study", "run.dir=out", OMP_NUM_THREADS=None)
    gated.until((gated.path / "gates/b").exists)
    driver.send_signal(signal.SIGINT)
    assert "a: no no" in gated.finish(driver, 130)
    assert stages(gated) == {"a": "finished", "b": "paused"}
