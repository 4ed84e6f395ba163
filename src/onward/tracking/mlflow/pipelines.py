"""The MLflow run that a pipeline's stages are nested under."""

import time
from typing import Any

from mlflow.entities import Run as MlflowRun

from onward.run import status
from onward.run.directory import find_runs
from onward.run.pipeline import Contents, Pipeline, Stage
from onward.tracking import bookkeeping
from onward.tracking.mlflow import description, names, sweeps
from onward.tracking.mlflow.names import ORDER, PIPELINE, RANK, as_text
from onward.tracking.mlflow.store import NOTE, STATUSES, Store
from onward.tracking.tracker import TrackedRun, conceal

_OWN = names.hidden("pipeline")  # of the pipeline's own run
_PROGRAM = names.hidden("program")
_STAGE = "onward.stage"
_LAST = "99999"  # in place of a rank


def tags(run: TrackedRun, store: Store, experiment: str) -> dict[str, str]:
    """What puts a new MLflow run in its pipeline, whose own run is made if need be."""
    if run.pipeline is None:
        return {}
    contents = run.pipeline.read()
    with _lock(run.pipeline):
        identity = {_OWN: names.key(contents.id), PIPELINE: names.key(contents.id), ORDER: "000"}
        identity |= {"mlflow.source.name": "onward", "mlflow.user": description.owner(run.path)}
        parent = store.active(experiment, _OWN, contents.id) or store.create(
            experiment, run.pipeline.path.name, contents.created, identity
        )
    return _member_tags(contents, run.folder.name, _LAST) | {sweeps.PARENT: parent.info.run_id}


def _member_tags(contents: Contents, stage: str, rank: str) -> dict[str, str]:
    place = [*contents.stages, stage].index(stage) + 1
    return {PIPELINE: names.key(contents.id), _STAGE: names.value(stage), ORDER: f"{place:03d}.{rank}"}


def update(pipeline: Pipeline, store: Store, experiment: str, config: dict[str, Any]) -> None:
    """Put its runs in order, and give it the status and the table of its stages."""
    with _lock(pipeline):  # so that whoever writes last has seen the latest
        contents = pipeline.read()
        if contents.unmade or (parent := store.active(experiment, _OWN, contents.id)) is None:
            return
        queue = status.Queue()
        states = {name: pipeline.state(stage, queue) for name, stage in contents.stages.items()}
        pages = _arrange(pipeline, contents, store, parent)
        rows = [["Stage", "Status", "Follows", "Command"]]
        for name, stage in contents.stages.items():
            command = conceal(" ".join([stage.kind, *stage.words]), {**config, "stage": stage.config})
            if stage.is_program and stage.ticket and name not in pages:
                own = {**_member_tags(contents, name, _LAST), **_program_tags(pipeline, stage, parent)}
                pages[name] = store.create(experiment, name, stage.ticket.time, own)
            if stage.is_program and name in pages:
                exit_file = pipeline.folder(stage).exit_file
                ended = exit_file.stat().st_mtime if exit_file.exists() else time.time()
                _describe(store, pages[name], states[name], as_text(command), ended)
            title = description.link(name, pages[name]) if name in pages else as_text(name)
            cells = [title, states[name], as_text(", ".join(stage.parents)), as_text(command)]
            rows.append(cells)
        overall = next(each for each in sweeps.PRECEDENCE if each in states.values())
        tables = [sweeps.markdown([row[:width] for row in rows]) for width in (4, 2)]
        note = tables[0] if len(tables[0].splitlines()) > len(rows) else tables[1]
        _describe(store, parent, overall, note, time.time())


def _program_tags(pipeline: Pipeline, stage: Stage, parent: MlflowRun) -> dict[str, str]:
    return {
        _PROGRAM: _identity(pipeline, stage),
        sweeps.PARENT: parent.info.run_id,
        **{key: parent.data.tags[key] for key in ("mlflow.source.name", "mlflow.user")},
    }


def _identity(pipeline: Pipeline, stage: Stage) -> str:
    """A program has no id. It stays the same one through retries, and until a change replaces it."""
    return bookkeeping.digest(f"{stage.name} {len(list(pipeline.path.glob(f'{stage.name}.old_*')))}")


def _arrange(pipeline: Pipeline, contents: Contents, store: Store, parent: MlflowRun) -> dict[str, MlflowRun]:
    """Number the runs of its stages, and take out those that a change has replaced. Returns each stage's own."""
    current = {
        _identity(pipeline, stage): name for name, stage in contents.stages.items() if stage.is_program
    }
    for run in find_runs(pipeline.path):
        record = run.read()
        ids = [record.id, record.sweep["id"]] if record.sweep else [record.id]
        current |= dict.fromkeys(map(names.key, ids), run.path.relative_to(pipeline.path).parts[0])
    pages = {}
    for member in store.search([parent.info.experiment_id], PIPELINE, contents.id):
        run_id = member.info.run_id
        tags = member.data.tags
        if _OWN in tags:
            continue
        stage = current.get(tags.get("onward.id") or tags.get("onward.sweep") or tags.get(_PROGRAM, ""))
        is_stage = tags.get(sweeps.PARENT) == parent.info.run_id
        is_active = member.info.lifecycle_stage == "active"
        if stage and "onward.superseded" not in tags:
            if is_stage and (is_active or stage not in pages):
                pages[stage] = member
            if is_active:
                wanted = _member_tags(contents, stage, "0" if is_stage else tags.get(RANK, _LAST))
                store.set_tags(run_id, {key: tag for key, tag in wanted.items() if tags.get(key) != tag})
        elif is_active:
            if stage is None:
                store.rename(run_id, f"[replaced] {member.info.run_name.removeprefix('[replaced] ')}")
                store.set_tags(run_id, {"onward.replaced": "true"})
            # PIPELINE goes last, since after a kill the run is found by it.
            for key in filter(tags.__contains__, (_STAGE, ORDER, *[sweeps.PARENT] * is_stage, PIPELINE)):
                store.write(store.client.delete_tag, run_id, key)
    return pages


def _describe(store: Store, target: MlflowRun, state: str, note: str, ended: float) -> None:
    if target.info.lifecycle_stage != "active":
        return
    if target.data.tags.get(NOTE) != note:
        store.label(target.info.run_id, NOTE, note)
    if target.data.tags.get("onward.status") != state:
        store.set_status(target.info.run_id, STATUSES[state], ended)
        store.set_tags(target.info.run_id, {"onward.status": state})


def _lock(pipeline: Pipeline) -> bookkeeping.Lock:
    return bookkeeping.Lock(pipeline.path / ".mlflow.lock")
