"""TensorBoard's files, as its own readers see them."""

import math
import shutil
import sys
from contextlib import closing

import pytest
from PIL import Image
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

import support
from onward.run.directory import Run
from onward.tracking import destinations
from onward.tracking.syncing import Sync
from support.commands import Project
from support.training import Calls, fit


def line(first, last, scale=1.0):
    return [(step, scale * step) for step in range(first, last + 1)]


def reader(path, purging=False):
    """Unless it is `purging`, it shows every point that the files hold."""
    everything = dict.fromkeys(("scalars", "images", "tensors"), 0)
    return EventAccumulator(str(path / "tensorboard"), everything, purge_orphaned_data=purging).Reload()


def curve(board, name="train/loss"):
    return [(each.step, each.value) for each in board.Scalars(name)]


def texts(board, name):
    return [(each.step, each.tensor_proto.string_val[0].decode()) for each in board.Tensors(name)]


def write_media(run, name, step, content):
    path = run.media / name / f"step_{step:08d}.{'txt' if isinstance(content, str) else 'png'}"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content) if isinstance(content, str) else content.save(path)
    return path


def test_each_point_text_and_image_is_there_once_after_a_kill(trainee, sync):
    job = trainee(config={"vars": {"api_key": "hunter2hunter2"}}).start().train(1, 8)
    image = write_media(job.run, "pictures/acc%401", 7, Image.new("RGB", (4, 2), "red"))
    assert sync(job.end("lost").run, to="tensorboard")
    job.start(5).train(6, 12).log(12, {"val/loss": math.nan}).end()
    write_media(job.run, "sample", 12, "```\n# hunter2hunter2")
    assert sync(job.run, to="tensorboard")
    files = set((job.run.path / "tensorboard").iterdir())
    assert sync(job.run, to="tensorboard") and set((job.run.path / "tensorboard").iterdir()) == files
    board = reader(job.run.path)
    assert curve(board) == line(1, 12) and math.isnan(curve(board, "val/loss")[0][1])
    (shown,) = board.Images("pictures/acc@1")
    assert (shown.step, shown.width, shown.encoded_image_string) == (7, 4, image.read_bytes())
    assert texts(board, "sample") == [(12, "````\n```\n# ***\n````")]
    assert [text.strip("`\n") for _, text in texts(board, "onward/status")] == ["lost", "finished"]
    ((_, config),) = texts(board, "onward/config")
    assert "lr: 0.1" in config and not any(b"hunter2" in each.read_bytes() for each in files)
    content = board.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    assert metadata.parse_session_start_info_plugin_data(content).hparams["lr"].number_value == 0.1


def test_a_file_that_a_kill_has_cut_anywhere_is_completed(trainee, sync):
    job = trainee().start().train(1, 8).end()
    assert sync(job.run, to="tensorboard")
    (file,) = (job.run.path / "tensorboard").iterdir()
    whole = file.read_bytes()
    for size in range(0, len(whole), 37):
        for each in file.parent.iterdir():
            each.unlink()
        file.write_bytes(whole[:size])
        assert sync(job.run, to="tensorboard")
        assert curve(reader(job.run.path, purging=True)) == curve(reader(job.run.path)) == line(1, 8)


def test_other_settings_take_back_the_undone_points_and_texts(trainee):
    job = trainee().start().train(1, 8)
    write_media(job.run, "sample", 4, "kept")
    undone = write_media(job.run, "sample", 7, "undone")
    with closing(Sync(destinations.named("tensorboard"), following=True)) as following:
        following.update([job.run])
        served = plugin_event_accumulator.EventAccumulator(str(job.run.path / "tensorboard")).Reload()
        undone.unlink()
        job.end("lost").start(5, rewrite=True).train(6, 7, 2.0).end()
        following.update([job.run])
    assert curve(reader(job.run.path)) == line(1, 5) + line(6, 7, 2.0)
    assert [each.step for each in served.Reload().Tensors("train/loss")] == list(range(1, 8))
    for board in (reader(job.run.path), served):
        assert [step for step, _ in texts(board, "sample")] == [4]


def test_a_resume_takes_back_the_media_of_the_steps_that_it_undoes(project, sync):
    def note(trainer):
        trainer.log({"notes/step": "text"})
        if trainer.state.step == 7:
            raise KeyError

    with pytest.raises(KeyError):
        fit("out", hooks=[Calls(after_step=note)], duration=9, checkpoint={"every": 4})
    run = Run("out")
    (run.media / "step_9.txt").write_text("the user's own")
    for later in run.checkpoints.all():  # a failure may save too
        if later.step > 4:
            shutil.rmtree(later.path)
    fit("out", hooks=[Calls(after_step=note)], duration=5, checkpoint={"every": 4})
    assert sorted(int(path.stem[5:]) for path in run.media.rglob("*.txt")) == [1, 2, 3, 4, 5, 9]
    assert sync(run, to="tensorboard")
    assert [step for step, _ in texts(reader(run.path), "notes/step")] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("name", ["tensorboard", "wandb"])
def test_a_missing_package_is_one_line_for_all_runs(trainee, sync, said, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    runs = [trainee(f"run_{n}", {"mirrors": [name]}).start().train(1, 2).end().run for n in range(2)]
    assert not sync(*runs, to=name)
    assert len(said) == 1 and f"pip install {name}" in said[0]
    assert f"pip install {name}" in destinations.named(name).describe_obstacle(runs[0])


@pytest.mark.slow
def test_a_run_that_is_killed_is_mirrored_as_it_trains(project, tmp_path_factory):
    shutil.copytree(support.PROJECT, project, dirs_exist_ok=True)
    with closing(Project(project, tmp_path_factory.mktemp("output"))) as commands:
        commands.train("run", "mirrors=[tensorboard]", "hooks.trouble.at.step11=KILL", code=-9)
        commands.onward("resume", "run")
    board = reader(project / "run")
    for name, values in support.curves("run").items():
        assert [step for step, _ in curve(board, name)] == list(values)
        assert dict(curve(board, name)) == pytest.approx(values, rel=1e-6)
    assert "finished" in texts(board, "onward/status")[-1][1]
