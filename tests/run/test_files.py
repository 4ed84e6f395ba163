import errno
import os
import signal
from pathlib import Path

import pytest

from onward import signals
from onward.errors import InputError
from onward.run import creation, files, predictions

HALF_WAY = """
from pathlib import Path
from onward.run import files
with files.appearing(Path(sys.argv[1])) as path:
    path.write_text("half")
    print("writing")
    sys.stdin.readline()
print("done")
"""
CRAMPED = """
import resource
from pathlib import Path
from onward import terminal
from onward.run import creation, predictions
from onward.run.directory import Run
resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
sys.stderr = sys.stdout
print(terminal.exit_code(lambda: %s))
"""


def write(name, text):
    with files.appearing(Path(name)) as path:
        path.write_text(text)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_leaves_the_old_file_and_nothing_in_a_retrys_way(python, number):
    write("out[1]", "old")
    writer = python(HALF_WAY, "out[1]")
    assert writer.stdout.readline() == "writing\n"
    writer.send_signal(number)
    writer.wait()
    assert Path("out[1]").read_text() == "old"
    assert number == signal.SIGKILL or (writer.returncode, os.listdir()) == (128 + number, ["out[1]"])
    write("out[1]", "new")
    assert os.listdir() == ["out[1]"] and Path("out[1]").read_text() == "new"


def test_a_second_writer_does_not_clear_the_firsts_files_away(python):
    first = python(HALF_WAY, "out")
    assert first.stdout.readline() == "writing\n"
    write("out", "second")
    print(file=first.stdin, flush=True)
    assert first.stdout.readline() == "done\n" and Path("out").read_text() == "half"


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_predictions_that_do_not_fit_cost_one_line(python, name):
    output = python(CRAMPED % f"predictions.write(Path('{name}'), [{{'index': list(range(99999))}}])").stdout
    assert f"{name} cannot be written: File too large" in output.readline()
    assert output.readline() == "2\n" and not os.listdir()


def test_an_error_in_reading_the_samples_is_not_blamed_on_the_output():
    with pytest.raises(FileNotFoundError):
        predictions.write(Path("out.jsonl"), map(os.stat, ["missing.png"]))
    assert not os.listdir()


def test_a_fork_that_did_not_fit_or_was_interrupted_can_be_repeated(python, run, save):
    save(3, weights="w" * 9999)
    checkpoint = run.checkpoints.latest()
    fork = "creation.fork(Run('run'), Run('run').checkpoints.latest(), Path('branch'))"
    output = python(CRAMPED % fork).stdout
    assert "branch cannot be written: File too large" in output.readline() and output.readline() == "2\n"
    with signals.caught(), pytest.raises(SystemExit):
        signals.request(signal.SIGTERM)
        creation.fork(run, checkpoint, Path("branch"))
    assert os.listdir() == ["run"]
    Path("branch").mkdir(mode=0o700)
    assert creation.fork(run, checkpoint, Path("branch")).checkpoints.latest().step == 3
    assert Path("branch").stat().st_mode & 0o777 == 0o700


def test_a_folder_does_not_take_the_place_of_the_working_directory():
    with pytest.raises(InputError, match="in use"), files.appearing(Path.cwd()):
        pytest.fail("It is refused before the work.")


def test_a_link_is_replaced_and_what_it_names_is_kept():
    write("mine", "old")
    Path("out").symlink_to("mine")
    write("out", "new")
    assert (Path("mine").read_text(), Path("out").read_text()) == ("old", "new")


def test_a_write_that_fails_leaves_the_old_content_and_no_draft(tmp_path):
    def write(draft):
        (draft / "inner").mkdir(parents=True)
        raise ZeroDivisionError

    (tmp_path / "folder").mkdir()
    files.write_atomically(path := tmp_path / "folder/note", "old")
    with pytest.raises(ZeroDivisionError):
        files.replace(path, write)
    assert os.listdir(path.parent) == ["note"] and path.read_text() == "old"


def test_after_a_passing_fault_a_folder_is_written_from_scratch(tmp_path):
    names = ["whole", "half"]

    def write(draft):
        draft.mkdir()
        (draft / names.pop()).touch()
        if names:
            raise OSError(errno.ESTALE, "Stale file handle")

    files.replace(tmp_path / "made", write)
    assert os.listdir(tmp_path / "made") == ["whole"]
