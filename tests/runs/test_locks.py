import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from onward.runs import locks

OPEN = "from pathlib import Path; from onward.runs import locks; lock = locks.Lock(Path(sys.argv[1]))\n"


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
from onward.runs.directory import Run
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


def test_a_file_system_without_locks_costs_one_warning(lock, monkeypatch, logged_warnings):
    def unsupported(*arguments):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(os, "lockf", unsupported)
    locks._warn_of_no_locks.cache_clear()
    for _ in range(2):
        assert lock.acquire()
        lock.release()
    assert len(logged_warnings) == 1 and "no locks" in logged_warnings[0]
