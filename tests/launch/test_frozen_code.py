import errno
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest

from onward.errors import InputError
from onward.launch import frozen_code, supervisor
from onward.run import creation, source_files
from onward.run.checkpoints import Checkpoint
from onward.run.directory import Run, find_runs


def write(root, contents):
    for name, content in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)


def new_run(path):
    return creation.create_run(Path(path), {"run": {"name": "toy"}})


def frozen(run):
    root = Path(run.frozen_path()[0])
    return {str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()}


def evaluate(run, code):
    """Under the path that a job has."""
    *python, start = supervisor.python(os.getpid, run.frozen_path())
    return subprocess.check_output([*python, f"{start}; {code}"], text=True).strip()


@pytest.fixture
def here(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return Path.cwd()


@pytest.fixture
def said():
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger = logging.getLogger("onward.launchers")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    yield lines
    logger.removeHandler(handler)
    logger.setLevel(logging.NOTSET)


def test_code_and_small_files_are_frozen_and_nothing_else(here, said):
    kept = {
        "mine.py": "",
        "conf/model/mine.yaml": "",
        "deep/er/tool.py": "",
        "notes/keep.log": "",
        "thé.txt": "",
    }
    write(here, kept)
    write(
        here,
        {
            ".gitignore": "\ufeffscratch/\r\n*.log\r\n/top.py\r\n!\r\n",
            "notes/.gitignore": "!keep.log",
            "scratch/a.py": "",
            "deep/a.log": "",
            "top.py": "",
            ".env": "TOKEN=1",
            "env/pyvenv.cfg": "",
            "env/lib/a.py": "",
            "mlflow.db": "",
            "mlruns/1/a.py": "",
            "__pycache__/mine.pyc": "",
            "corpus.txt": "x" * (source_files.DATA_FILE_BYTES + 1),
            **{f"images/{n % 30}/{n}.png": "" for n in range(600)},
            **{f"{n}.jpg": "" for n in range(600)},
        },
    )
    os.mkfifo(here / "pipe")
    (here / "deep/loop").symlink_to(here)
    (here / "broken.py").symlink_to("nowhere")
    write(new_run("runs/toy/run_0").path, {"code/old.py": ""})
    run = new_run("runs/toy/run_1")
    frozen_code.freeze([run], run.path, [])
    assert frozen(run) == set(kept)
    assert said == [
        "The frozen code leaves out, as data: corpus.txt, *.jpg, images. Jobs read those in place."
    ]


def test_a_repositorys_rules_hold_in_a_subfolder(here, monkeypatch):
    write(
        here,
        {".git/info/exclude": "b.py", ".gitignore": "a.py", "sub/a.py": "", "sub/b.py": "", "sub/c.py": ""},
    )
    monkeypatch.chdir("sub")
    run = new_run("run")
    frozen_code.freeze([run], run.path, [])
    assert frozen(run) == {"c.py"}


def test_edits_after_freezing_reach_neither_the_project_nor_editable_installs(here, tmp_path, monkeypatch):
    write(here, {"mine.py": "import os, indirect as i\nVALUE = 1", "src/inner/__init__.py": "VALUE = 2"})
    elsewhere = {"named/__init__.py": "from ._built import VALUE", "named/_built.py": "VALUE = 3"}
    write(
        tmp_path / "lib",
        {**elsewhere, "named/.gitignore": "_built.py", "indirect.py": "VALUE = 4", "unused.py": ""},
    )
    monkeypatch.syspath_prepend(tmp_path / "lib")
    monkeypatch.syspath_prepend(here / "src")
    runs = [new_run(f"sweep/run_{index}") for index in range(2)]
    frozen_code.freeze(runs, here / "sweep", ["mine", "inner.models", "named", "torch.nn", "no_such_module"])
    for path in [*here.glob("*.py"), *here.glob("src/*/*.py"), *(tmp_path / "lib").rglob("*.py")]:
        path.write_text("VALUE = 0")
    moved = shutil.move(here / "sweep", tmp_path / "moved")
    run = Run(moved / "run_1")
    code = "import mine, inner, named, indirect; print(mine.VALUE, inner.VALUE, named.VALUE, indirect.VALUE)"
    assert evaluate(run, code) == "1 2 3 4"
    (copy,) = (moved / "code").glob("*/project/..")
    assert not {"torch", "unused.py", "os.py"} & set(os.listdir(copy / "packages"))
    if "site-packages" not in sys.modules["onward"].__file__:
        assert evaluate(run, "import onward; print(onward.__file__)").startswith(str(copy.resolve()))


def test_resuming_after_a_fix_says_so_and_leaves_a_siblings_copy_alone(here, said):
    write(here, {"mine.py": "VALUE = 1"})
    first, second = (new_run(f"sweep/run_{index}") for index in range(2))
    frozen_code.freeze([first, second], here / "sweep", ["mine"])
    write(here, {"predictions.csv": "1,2"})
    frozen_code.freeze([first], here / "sweep", [])
    assert said == []
    write(here, {"mine.py": "VALUE = 2"})
    frozen_code.freeze([first], here / "sweep", ["mine"])
    assert said == ["The code has changed since the last launch (mine.py). Using the current code."]
    assert [evaluate(run, "import mine; print(mine.VALUE)") for run in (first, second)] == ["2", "1"]
    assert len(find_runs(here)) == 2


def test_a_fork_gets_its_own_copy_and_hears_of_a_change(here, said):
    write(here, {"mine.py": "VALUE = 1"})
    original = new_run("original")
    frozen_code.freeze([original], original.path, ["mine"])
    for name, value in (("same", 1), ("other", 2)):
        write(here, {"mine.py": f"VALUE = {value}"})
        fork = creation.create_run(here / name, original.config(), code=original.read().code)
        frozen_code.freeze([fork], fork.path, ["mine"])
        assert evaluate(fork, "import mine; print(mine.VALUE)") == str(value)
        assert len(said) == value - 1


def test_past_the_limit_a_launch_is_refused_and_a_foreground_run_keeps_what_it_imports(here):
    write(here, {"mine.py": "import os; import helper", "helper.py": "", "other.py": ""})
    with (here / "huge.so").open("wb") as file:
        file.truncate(source_files.MAX_BYTES + 1)
    run = new_run("run")
    with pytest.raises(InputError, match=r"100 MB.*\.gitignore"):
        frozen_code.freeze([run], run.path, ["mine"])
    frozen_code.freeze([run], run.path, ["mine"], required=False)
    assert frozen(run) == {"mine.py", "helper.py"}


def test_a_package_that_is_too_large_is_imported_in_place_and_the_run_says_so(here, said):
    write(here, {".gitignore": "*.so", "big/__init__.py": "VALUE = 1"})
    with (here / "big/huge.so").open("wb") as file:
        file.truncate(source_files.MAX_BYTES + 1)
    run = new_run("run")
    frozen_code.freeze([run], run.path, ["big"])
    assert evaluate(run, "import big; print(big.VALUE)") == "1"
    assert "big is too large to freeze" in run.read().warnings[0]


def test_ignored_modules_are_frozen_if_they_are_imported(here, monkeypatch):
    modules = {"mine.py": "import local.net, pack", "local/net.py": "", "pack/__init__.py": ""}
    modules |= {"pack/data/rows.py": "", "plugins/late_one.py": ""}
    write(here, {**modules, ".gitignore": "local/\ndata/\nplugins/", "local/notes.txt": ""})
    monkeypatch.syspath_prepend(here)
    monkeypatch.setitem(sys.modules, "late_one", ModuleType("late_one"))
    sys.modules["late_one"].__file__ = str(here / "plugins/late_one.py")
    run = new_run("run")
    frozen_code.freeze([run], run.path, ["mine"])
    assert frozen(run) == set(modules)


def test_data_beside_the_code_is_found_from_the_copy(here):
    text = "from pathlib import Path\nHOME = Path(__file__).parent\n"
    text += "PATHS = [*HOME.glob('*/*.txt'), *sorted(HOME.glob('*.txt'))]"
    write(here, {"mine.py": text, "rows/a.txt": "ab", "big.txt": "x" * (2 << 20), "small.txt": "abc"})
    write(here, {".gitignore": "rows/\nruns/\nscratch.py", "scratch.py": ""})
    run = new_run("runs/run")
    frozen_code.freeze([run], run.path, ["mine"])
    sizes = "from mine import *; print(*(len(each.read_text()) for each in PATHS))"
    assert evaluate(run, sizes) == f"2 {2 << 20} 3"
    copy = Path(run.frozen_path()[0])
    assert {path.name for path in copy.iterdir() if path.is_symlink()} == {"rows", "big.txt"}


@pytest.mark.parametrize("target", ["../target", "vendor"])
def test_what_is_installed_on_pythonpath_is_imported_in_place(here, monkeypatch, target):
    folder = (here / target).resolve()
    record = "library/__init__.py,,\nlibrary/huge.so,,\nlibrary-1.dist-info/RECORD,,\n"
    write(
        folder, {"library/__init__.py": "", "library-1.dist-info/RECORD": record, "own.py": "import library"}
    )
    with (folder / "library/huge.so").open("wb") as file:
        file.truncate(source_files.MAX_BYTES + 1)
    monkeypatch.setenv("PYTHONPATH", str(folder))
    monkeypatch.syspath_prepend(folder)
    run = new_run("run")
    frozen_code.freeze([run], run.path, ["library", "own"])
    own, library = evaluate(run, "import own; print(own.__file__, own.library.__file__)").split()
    assert Path(own).is_relative_to(run.path) and Path(library).is_relative_to(folder)
    assert not run.read().warnings


def test_no_copy_is_more_readable_than_its_source(here, tmp_path):
    write(here, {"open/a.txt": "", "private/deep/b.txt": "", "mine.py": ""})
    write(tmp_path, {"locked/c.txt": ""})
    (here / "c.txt").symlink_to(tmp_path / "locked/c.txt")
    for folder in (here / "private", tmp_path / "locked"):
        folder.chmod(0o700)

    def readable(run):
        frozen_code.freeze([run], run.path, [])
        copy = Path(run.frozen_path()[0])
        closed = [path for path in [copy, *copy.rglob("*")] if not path.stat().st_mode & 0o055]
        return {
            str(path.relative_to(copy))
            for path in copy.rglob("*")
            if not any(map(path.is_relative_to, closed))
        }

    assert readable(new_run("run")) == {"open", "open/a.txt", "mine.py"}
    here.chmod(0o700)
    assert readable(new_run(tmp_path / "scratch/run")) == set()


def test_each_checkpoint_keeps_the_code_that_trained_it_in_a_fork_too(here):
    def launch(run, value, *steps):
        write(here, {"mine.py": f"VALUE = {value}"})
        frozen_code.freeze([run], run.path, ["mine"])
        for step in steps:
            folder = run.checkpoints.staging(step, "test")
            write(folder, {"config.yaml": "run: {name: toy}"})
            run.checkpoints.commit(Checkpoint(folder, step, 1, 0, "val/loss", "min", step, False, {}))

    def values(run, *steps):
        return [int(Path(run.frozen_path(step)[0], "mine.py").read_text()[-1]) for step in steps]

    run = new_run("run")
    for launched in [(1,), (2, 10, 20), (3,), (4, 30), (5,)]:
        launch(run, *launched)
    assert values(run, 10, 20, 30, None) == [2, 2, 4, 5]
    fork = creation.fork(run, run.checkpoints.all()[1], here / "fork")
    launch(fork, 6, 30)
    shutil.rmtree(run.path)
    assert values(fork, 10, 20, 30) == [2, 2, 6]


def test_a_large_data_folder_is_not_looked_through(here, monkeypatch):
    write(here, {f"images/{n % 50}/{n}.png": "" for n in range(5000)})
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda folder: listed.append(folder) or scandir(folder))
    assert source_files.Selection(here).scan().left_out == [here / "images"]
    assert len(listed) < 10


def test_a_listing_that_falters_loses_no_folder(here, monkeypatch):
    write(here, {"pack/__init__.py": ""})
    faults, scandir = [OSError(errno.ESTALE, "Stale file handle")], os.scandir

    def faltering(folder):
        if folder == str(here / "pack") and faults:
            raise faults.pop()
        return scandir(folder)

    run = new_run("run")
    monkeypatch.setattr(os, "scandir", faltering)
    frozen_code.freeze([run], run.path, [])
    assert not faults and frozen(run) == {"pack/__init__.py"}
