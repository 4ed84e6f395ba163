"""A frozen base goes to MLflow once, and what is fetched from there can be used."""

import shutil
from pathlib import Path

import pytest
import torch

from onward import InputError
from onward.checkpoint.init_weights import open_source
from onward.run.directory import Run
from support.training import fit, net, pause_at, paused


@pytest.mark.parametrize("mode", ["weights", "full"])
def test_the_base_is_uploaded_once_and_a_fetched_checkpoint_loads(store, sync, monkeypatch, mode):
    from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository

    def train():
        model = net(width=300)
        model.blocks.requires_grad_(False)
        fit("run", model, hooks=[pause_at(4)], mlflow={"live": False, "checkpoints": mode})
        return model

    def counted(repository, file, folder):
        uploads.append(Path(file).name)
        upload(repository, file, folder)

    uploads = []
    upload = LocalArtifactRepository.log_artifact
    monkeypatch.setattr(LocalArtifactRepository, "log_artifact", counted)
    with paused():
        train()
    run = Run("run")
    assert sync(run)
    model = train()
    assert sync(run)
    assert uploads.count("model.safetensors") >= 2
    assert sum(name.startswith("frozen.") for name in uploads) == 1
    for name in store.artifacts(run, "checkpoints"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(store.artifact(run, name))
    last = store.of(run).data.tags["onward.last_checkpoint"]
    for path in (last, f"{last}/model.safetensors"):
        with open_source(path) as source:
            torch.testing.assert_close(dict(source.weights), model.state_dict(), rtol=0, atol=0)
    shutil.rmtree("checkpoints/frozen")
    with pytest.raises(InputError, match="fetch checkpoints/frozen"), open_source(last):
        pass
