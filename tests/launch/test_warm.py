import gzip
import itertools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from onward.config import fields
from onward.config.launcher import LauncherSettings
from onward.launch import warm
from onward.launch.supervisor import Job, python
from onward.run import status
from support import assert_same, record, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")]

SITE = """
import os, sys

def note(event, arguments):
    if event == "import" and arguments[0] == "torch":
        with open(os.environ["IMPORTS"], "a") as file:
            print(os.getpid(), file=file)

sys.addaudithook(note)
"""
WITNESS = """
import atexit, gzip, json, os, random, sys
import numpy, psutil, torch
from mine import data
from onward import Hook

DRAWN = [random.random(), numpy.random.rand(), torch.rand(()).item()]

class Witness(Hook):
    def before_fit(self, trainer):
        name = f"{trainer.run_dir}/witness_{trainer.rank}"
        warm = psutil.Process().parent().parent()
        seen = {
            "drawn": DRAWN,
            "leads": os.getsid(0) == os.getpid(),
            "command": psutil.Process().cmdline(),
            "warm": warm.pid,
            "path": sys.path,
            "onward": sys.modules["onward.train.loop"].__file__,
        }
        torch.left_open = gzip.open(f"{name}.gz", "wt")
        json.dump(seen, torch.left_open)
        atexit.register(os.write, 2, f"Last words of {name}".encode())
        if trainer.run_dir.name == "run_1" and trainer.rank == 0:
            assert "forking" in " ".join(warm.cmdline())
            warm.kill()
"""


def test_runs_share_one_import_and_nothing_else_and_outlive_the_warm_process(project, tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    (site / "sitecustomize.py").write_text(SITE)
    (project / "witness.py").write_text(WITNESS)
    words = ("-m", "seed=0,1,2", "launcher.ranks=2", "launcher.max_parallel=1", "data._target_=witness.data")
    variables = {"PYTHONPATH": str(site), "IMPORTS": str(site / "imports")}
    project.train("sweep", *words, "+hooks.witness._target_=witness.Witness", env=variables)

    seen = []
    for run in (project / f"sweep/run_{index}" for index in range(3)):
        assert [each["status"] for each in record(run)["attempts"]] == ["finished"]
        for rank in range(2):
            seen.append(json.loads(gzip.decompress((run / f"witness_{rank}.gz").read_bytes())))
            assert seen[-1]["leads"] and str(run) in seen[-1]["command"]
            assert Path(seen[-1]["onward"]).is_relative_to(project / "sweep/code")
            assert len(seen[-1]["path"]) == len(set(seen[-1]["path"]))
            said = (run / f"logs/rank_{rank}.out").read_text()
            assert said.count("Last words") == 1 and said.endswith(f"{run.name}/witness_{rank}")
    (earlier,), (later,) = (record(project / f"sweep/run_{index}")["attempts"] for index in range(2))
    assert later["started"] - later["seconds"]["starting"] > earlier["heartbeat"]
    first, second = map(int, (site / "imports").read_text().split())
    assert [each["warm"] for each in seen[::2]] == [first, first, second]
    assert len({number for each in seen for number in each["drawn"]}) == 18

    project.ranks(2, "alone", "seed=2", "+hooks.witness._target_=onward.Hook")
    assert_same(project / "sweep/run_2", project / "alone")


PROBE = """
import json, os, signal, sys

def main():
    forked = "torch" in sys.modules
    import torch, tqdm
    names = ("CUDA_VISIBLE_DEVICES", "ONWARD_NOTE", "OMP_NUM_THREADS")
    seen = [hash("a"), torch.get_num_threads(), [os.environ.get(name) for name in names], tqdm.__file__]
    print(json.dumps([forked, os.getppid(), [*seen, sys.argv]]))
    if sys.argv[1] == "wait":
        signal.sigwait([signal.SIGTERM])
    sys.exit(7)

def supervise():
    from onward.job import __main__ as rank
    from onward.launch import forking
    print(len(os.sched_getaffinity(0)))
    rank.main.__code__ = (lambda: exec(sys.argv[1], {})).__code__
    command = forking.python(rank.main, sys.path[:1], sys.argv[1])
    sys.exit(forking.start_rank(command, os.environ, sys.stdout.buffer).wait())
"""


@pytest.fixture
def start(tmp_path):
    """Starts the probe as a queue would a run. Returns its process, and a function that gives what it has seen."""
    (tmp_path / "probe.py").write_text(PROBE)
    code = [str(tmp_path)]
    settings = fields.fill(LauncherSettings, {})

    numbers = itertools.count()

    def started(word, function="probe.main", **variables):
        command = python(function, code, word)
        job = Job(
            tmp_path, settings, "", tmp_path, code, status.this_owner(), 1, "cpu", False, command=command
        )
        path = tmp_path / f"{next(numbers)}.out"
        with path.open("wb") as output:
            process = warm.start(job, {**os.environ, **variables}, output)
        return process, lambda: json.loads(wait_for(lambda: path.read_text().rpartition("\n")[0]))

    yield started
    warm._close()


def test_a_fork_has_the_variables_of_its_own_run_and_takes_signals(start, tmp_path):
    common = {"PYTHONHASHSEED": "1", "OMP_NUM_THREADS": "1"}
    first, first_saw = start("wait", **common, CUDA_VISIBLE_DEVICES="64", ONWARD_NOTE="first")
    forked, parent, seen = first_saw()
    assert forked and seen[1:3] == [1, ["64", "first", "1"]]
    os.kill(parent, signal.SIGUSR2)  # SLURM warns every process of a step
    second, second_saw = start("end", **common, CUDA_VISIBLE_DEVICES="65")
    assert second_saw()[:2] == [True, parent] and second_saw()[2][2] == ["65", None, "1"]
    assert (second.wait(60), first.poll()) == (7, None)
    first.send_signal(signal.SIGTERM)
    assert first.wait(60) == 7
    killed, _ = start("wait", **common)
    killed.kill()
    assert killed.wait(60) == -signal.SIGKILL

    other = {"PYTHONHASHSEED": "2", "OMP_NUM_THREADS": "2"}
    third, third_saw = start("other", **other)
    command = python("probe.main", [str(tmp_path)], "other")
    fresh = subprocess.run(command, env={**os.environ, **other}, capture_output=True)
    assert third.wait(60) == 7
    assert third_saw()[0] and third_saw()[2] == json.loads(fresh.stdout)[2]
    assert third_saw()[2][0] != seen[0]
    warm._close()
    assert not psutil.pid_exists(parent)


ENDINGS = [
    "raise SystemExit(259)",
    "raise SystemExit('words')",
    "import sys; print('closed'); sys.stdout.close(); sys.stderr = None",
    "import sys; sys.excepthook = lambda kind, *_: print(kind); 1 / 0",
    "import atexit, threading as t; atexit.register(print, 'last'); t.Timer(0.1, print, ['late']).start()",
    "import logging as l, logging.handlers as h; "
    "l.root.addHandler(h.MemoryHandler(9, target=l.StreamHandler())); l.warning('held back')",
    "import json; json.JSONEncoder.kept = open(1, 'w', closefd=False); json.JSONEncoder.kept.write('kept')",
    "import ctypes as c; libc = c.CDLL(None); libc.fdopen.restype = c.c_void_p; "
    "libc.fputs(b'held by C', c.c_void_p(libc.fdopen(libc.dup(1), b'w')))",
    "import ctypes as c, _sqlite3; libc = c.CDLL(None); libc.strdup.restype = c.c_void_p; "
    "libc.__cxa_atexit(libc.puts, c.c_void_p(libc.strdup(b'a library ends')), None)",
]


def test_a_forked_rank_ends_as_a_fresh_one_and_only_it_is_bound_to_a_cpu(start, tmp_path):
    cpus = len(os.sched_getaffinity(0))
    variables = {"OMP_NUM_THREADS": "1", "OMP_PROC_BIND": "true"}
    bound = "import os, torch; print(os.sched_getaffinity(0))"
    for number, text in enumerate([*ENDINGS, bound]):
        process, _ = start(text, "probe.supervise", **variables)
        fresh = subprocess.run(
            [sys.executable, "-u", "-c", text],
            env={**os.environ, **variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert fresh.stdout or fresh.returncode
        assert process.wait(60) == fresh.returncode, text
        assert (tmp_path / f"{number}.out").read_text() == f"{cpus}\n{fresh.stdout}", text


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("cProfile", ""),
        ("site/sitecustomize", "device = open('/dev/zero')"),
        ("site/sitecustomize", "import threading as t; t.Thread(target=t.Event().wait, daemon=True).start()"),
    ],
)
def test_no_run_is_forked_after_the_users_code_a_device_or_a_thread(
    start, tmp_path, tmp_path_factory, name, text
):
    site = tmp_path_factory.mktemp("site")
    (site / "sitecustomize.py" if name.startswith("site/") else tmp_path / f"{name}.py").write_text(text)
    process, saw = start("end", PYTHONPATH=str(site))
    assert process.wait(120) == 7 and not saw()[0]
