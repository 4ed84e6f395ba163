import errno
import fcntl
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from onward.run import locks, status, writer
from onward.run.directory import Run
from support import assert_same
from support.training import fit, pause_at, paused

OPEN = "from pathlib import Path; from onward.run import locks; lock = locks.Lock(Path(sys.argv[1]))\n"


@pytest.fixture
def lock(tmp_path):
    lock = locks.Lock(tmp_path / "lock")
    yield lock
    lock.release()


def test_a_lock_is_one_processes_until_it_is_killed(python, lock):
    assert not lock.is_held()
    holder = python(OPEN + "print(lock.acquire())", "lock")
    assert holder.stdout.readline() == "True\n"
    assert lock.is_held() and not lock.acquire()
    holder.kill()
    holder.wait()
    assert not lock.is_held() and lock.acquire()


def test_asking_about_a_lock_under_another_name_does_not_lose_it(python, lock, tmp_path):
    assert lock.acquire()
    (tmp_path / "alias").symlink_to(tmp_path)
    alias = locks.Lock(tmp_path / "alias/lock")
    assert alias.is_held() and not alias.acquire()
    assert python(OPEN + "print(lock.acquire())", "lock").stdout.readline() == "False\n"


def test_a_forked_child_does_not_keep_its_parents_lock(python, lock):
    parent = python(OPEN + "import os; lock.acquire(); os.fork() or print('forked')", "lock")
    assert parent.stdout.readline() == "forked\n" and lock.is_held()
    parent.kill()
    parent.wait()
    assert not lock.is_held()


def test_no_edit_of_a_record_is_lost_among_processes_and_threads(python, run):
    code = """
from onward.run.directory import Run
print("ready")
sys.stdin.readline()
for _ in range(20):
    with Run(sys.argv[1]).editing() as record:
        record.step += 1
print("done")
"""

    def count(_):
        with run.editing() as record:
            record.step += 1

    others = [python(code, run.path) for _ in range(2)]
    assert [other.stdout.readline() for other in others] == ["ready\n"] * 2
    for other in others:
        print(file=other.stdin, flush=True)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(count, range(20)))
    assert [other.stdout.readline() for other in others] == ["done\n"] * 2
    assert run.read().step == 60


@pytest.fixture
def no_locks(monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "fcntl", unsupported)


def test_a_file_system_without_locks_costs_one_warning(lock, no_locks, logged_warnings):
    locks._warn_of_no_locks.cache_clear()
    for _ in range(2):
        assert lock.acquire()
        lock.release()
    assert len(logged_warnings) == 1 and "no locks" in logged_warnings[0]


@pytest.mark.parametrize(
    ("holder", "own", "taken"),
    [
        (("7", "0"), ("7", "1"), True),
        (("7", "1"), ("7", "1"), False),
        (("7", "2"), ("7", "1"), False),
        (("8", "0"), ("7", "1"), False),
        (("", "0"), ("7", "1"), False),
        (("7", "0"), ("", "0"), False),
    ],
)
def test_only_a_later_start_of_the_same_job_takes_over_a_lock(python, lock, monkeypatch, holder, own, taken):
    def enter(start):
        monkeypatch.setenv("SLURM_JOB_ID", start[0])
        monkeypatch.setenv("SLURM_RESTART_COUNT", start[1])

    monkeypatch.setattr(locks, "_CONFIRM_SECONDS", 0.05)
    enter(holder)
    assert python(OPEN + "print(lock.acquire())", "lock").stdout.readline() == "True\n"
    enter(own)
    assert lock.is_held() != taken and lock.acquire() == taken
    assert python(OPEN + "print(lock.acquire())", "lock").stdout.readline() == "False\n"


@pytest.mark.parametrize("noted", [True, False], ids=["noted", "no_note"])
def test_a_requeued_job_resumes_past_the_locks_of_its_dead_node(python, monkeypatch, noted):
    """The node is played by a process that holds both locks for good, as an NFSv3 server would for it."""
    monkeypatch.setattr(locks, "_CONFIRM_SECONDS", 0.05)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    with paused():
        fit("run", hooks=[pause_at(5)])
    with Run("run").editing() as record:
        record.status = record.attempts[-1].status = "running"
        record.attempts[-1].host = "dead"
    for path in (Path("run/.writer.lock"), Path("run/.record.lock")):
        assert python(OPEN + "print(lock.acquire())", path).stdout.readline() == "True\n"
        if not noted:
            path.write_bytes(b"")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    fit("run", hooks=[pause_at(5)])
    fit("unbroken", hooks=[pause_at()])
    assert_same("run", "unbroken")


def test_a_lock_outlasts_a_copy_of_its_folder(python, run):
    lock = run.writer_lock
    assert lock.acquire()
    with run.editing():
        shutil.copytree(run.path, "backup")
        for name in ("run/.writer.lock", "run/.record.lock"):
            assert (
                python(OPEN + "print(lock.is_held(), lock.acquire())", name).stdout.read(11) == "True False\n"
            )
    lock.release()
    assert python(OPEN + "print(lock.acquire())", "run/.writer.lock").stdout.readline() == "True\n"


def test_a_forked_child_that_leaves_its_parents_section_releases_nothing(python, lock):
    code = (
        "import os\nlock.acquire()\nif not os.fork(): lock.release(); os._exit(0)\nos.wait(); print('left')"
    )
    assert python(OPEN + code, "lock").stdout.readline() == "left\n" and lock.is_held()


def test_a_child_forked_during_another_threads_edit_can_edit(python, run):
    code = """
import os, signal, threading
from onward.run.directory import Run
inside, forked = threading.Event(), threading.Event()
def edit():
    with Run("run").editing() as record:
        record.step += 1
        inside.set()
        forked.wait()
threading.Thread(target=edit).start()
inside.wait()
child = os.fork()
forked.set()
if not child:
    signal.alarm(20)
    edit()
    os._exit(0)
print(os.wait()[1])
"""
    assert python(code).stdout.readline() == "0\n" and run.read().step == 2


def test_the_record_lock_of_an_earlier_release_keeps_us_out(python, lock):
    code = "import os; os.lockf(os.open('lock', os.O_RDWR | os.O_CREAT), os.F_TLOCK, 0); print('held')"
    assert python(code).stdout.readline() == "held\n" and lock.is_held() and not lock.acquire()


def test_without_locks_a_run_is_running_while_its_process_beats(python, run, no_locks):
    trainer = python("")
    (run.path / ".writer.lock").touch()
    with run.editing() as record:
        record.status = "running"
        record.attempts = [writer.new_attempt(0, pid=trainer.pid)]
    assert status.read(run) == "running"
    with pytest.raises(writer.BusyError):
        writer.Writer(run)
    trainer.kill()
    trainer.wait()
    assert status.read(run) == "lost"


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_locks_hold_in_a_python_that_lacks_linuxs_constants(python, tmp_path, platform):
    """As conda's and uv's do, which are built against an old C library."""
    code = f"""
import fcntl, importlib, shutil
{OPEN}
for name in [name for name in vars(fcntl) if "OFD" in name]:
    delattr(fcntl, name)
sys.platform = {platform!r}
lock = importlib.reload(locks).Lock(Path("lock"))
print(lock.is_held(), lock.acquire(), bool(shutil.copy("lock", "copy")))
"""
    holder = python(code, "lock")
    assert holder.stdout.readline() == "False True True\n"
    assert python(code, "lock").stdout.readline() == "True False True\n"
    holder.kill()
    holder.wait()
    assert python(code, "lock").stdout.readline() == "False True True\n"
