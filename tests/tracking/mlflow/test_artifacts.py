"""What is uploaded, and what is pruned."""

import shutil
from types import SimpleNamespace

import pytest

from onward.run.directory import Run


def checkpoints(store, run):
    return [name.removeprefix("checkpoints/step_000000") for name in store.artifacts(run, "checkpoints")]


def test_best_and_last_weights_are_uploaded_and_older_ones_pruned(trainee, store, sync):
    job = trainee().start()
    for step, score in {10: 3.0, 20: 1.0, 30: 2.0, 40: None}.items():
        sync(job.save(step, score).run)
    sync(job.save(40, weights=b"WEIGHTS").run)
    assert checkpoints(store, job.run) == [
        f"{s}/{n}" for s in (20, 40) for n in ("config.yaml", "model.safetensors")
    ]
    assert store.artifact(job.run, "checkpoints/step_00000040/model.safetensors") == b"WEIGHTS"
    assert store.of(job.run).data.tags["onward.best_checkpoint"] == "checkpoints/step_00000020"
    job.end()


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("none", []),
        ("weights", []),
        ("full", ["10/config.yaml", "10/manifest.json", "10/model.safetensors", "10/optimizer.safetensors"]),
    ],
)
def test_only_full_uploads_past_the_size_limit(trainee, store, sync, said, monkeypatch, mode, expected):
    monkeypatch.setattr("onward.tracking.mlflow.artifacts.WEIGHTS_LIMIT_BYTES", 3)
    job = trainee(config={"mlflow": {"checkpoints": mode}}).start().save(10).end()
    assert sync(job.run)
    assert sync(job.run)
    assert checkpoints(store, job.run) == expected
    assert sum("over the limit" in line for line in said) == (mode == "weights")


def test_a_checkpoint_pruned_during_its_upload_gives_way_to_the_next(trainee, store, sync, monkeypatch):
    from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository

    job = trainee().start().save(10)
    upload = LocalArtifactRepository.log_artifact

    def upload_while_training(repository, file, folder):
        upload(repository, file, folder)
        if folder == "checkpoints/step_00000010":
            job.save(20).save(30).end()

    monkeypatch.setattr(LocalArtifactRepository, "log_artifact", upload_while_training)
    assert sync(job.run)
    assert checkpoints(store, job.run) == ["30/config.yaml", "30/model.safetensors"]


@pytest.mark.parametrize(("code", "refused"), [(403, True), (429, False), (503, False)])
@pytest.mark.parametrize("library", ["botocore", "requests"])
def test_a_refusal_to_delete_is_accepted_and_an_outage_is_tried_again(
    trainee, store, sync, said, monkeypatch, library, code, refused
):
    from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository

    def delete(repository, path):
        error = Exception("The bucket says no")
        error.response = SimpleNamespace(status_code=code)
        if library == "botocore":
            error.response = {"Error": {"Code": "No"}, "ResponseMetadata": {"HTTPStatusCode": code}}
        raise error

    job = trainee().start()
    assert sync(job.save(10).run)
    with monkeypatch.context() as patch:
        patch.setattr(LocalArtifactRepository, "delete_artifacts", delete)
        assert sync(job.save(20).end().run) == refused
    assert ("so it stays" if refused else "The bucket says no") in said[-1]
    assert sync(job.run)
    assert {name[:2] for name in checkpoints(store, job.run)} == ({"10", "20"} if refused else {"20"})


def test_media_config_and_logs_are_uploaded_and_follow_their_files(trainee, store, sync):
    job = trainee().start()
    for name in (
        "media/text/step_00000010.txt",
        "media/text/.half.tmp",
        "media/a#b/x.png",
        "logs/rank_0.log",
    ):
        (job.run.path / name).parent.mkdir(parents=True, exist_ok=True)
        (job.run.path / name).write_text("words")
    sync(job.run)
    job.end("paused").run.change_config({**job.run.stored_config(), "lr": 0.2})
    sync(job.start().end().run)
    config, log, odd, text = store.artifacts(job.run)
    assert (config, log, text) == ("config.yaml", "logs/rank_0.log", "media/text/step_00000010.txt")
    assert odd.startswith("media/a_b/x") and odd.endswith(".png")
    assert b"lr: 0.2" in store.artifact(job.run, "config.yaml")


def test_a_moved_project_keeps_its_store_and_artifacts(trainee, sync, reader, project, empty_store, said):
    old, new = project / "runs" / "old place", project / "new"
    job = trainee("old place/run_0", launch_dir=str(old), mlflow_uri=f"sqlite:///{old / 'mlflow.db'}")
    shutil.copy(empty_store, old)
    sync(job.start().save(10).end().run)
    old.rename(new)
    (new / "run_0" / "media").mkdir()
    (new / "run_0" / "media" / "late.txt").write_text("words")
    assert sync(moved := Run(new / "run_0"))
    assert not old.exists()
    assert any(f"{old} is gone" in line for line in said)
    store = reader(f"sqlite:///{new / 'mlflow.db'}")
    assert store.artifact(moved, "media/late.txt") == b"words"
    assert store.artifact(moved, "checkpoints/step_00000010/model.safetensors") == b"weights"
