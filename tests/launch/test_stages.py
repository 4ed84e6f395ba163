"""From a pipeline's file to its folder: overrides, checks, the dry run, and changed words."""

import json
import logging
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

import support
from onward.cli.arguments import parser_of
from onward.cli.pipeline import composer_of
from onward.config import resolvers, trees
from onward.config.composing import Composed, Composer
from onward.errors import InputError
from onward.launch import pipeline_launch, pipelines
from onward.run import disk, files, status
from onward.run.directory import Run
from onward.run.pipeline import Pipeline
from onward.run.record import Attempt

PYTHON = shlex.quote(sys.executable)
STUDY = """\
pre:   train experiment=tiny
other: run true
tune:  train -m experiment=tiny init.path=${stage:pre} seed=0,1
score: eval ${stage:tune}
"""


@pytest.fixture
def make(project, monkeypatch, caplog):
    """Makes a pipeline's folder in this process, and launches nothing."""
    monkeypatch.syspath_prepend(project.path)
    logger = logging.getLogger("onward")
    logger.addHandler(caplog.handler)
    caplog.set_level(logging.INFO, "onward")

    def make(text, *overrides, folder="out"):
        write(text)
        caplog.clear()
        return pipeline_launch.make(composer_of("study", [f"run.dir={folder}", *overrides]))

    yield make
    logger.removeHandler(caplog.handler)
    sys.modules.pop("mine", None)


def write(text):
    Path("conf/pipeline").mkdir(exist_ok=True)
    Path("conf/pipeline/study.yaml").write_text(text)


def finish(pipeline):
    """Returns a mark that each stage's folder then holds."""
    for stage in pipeline.read().stages.values():
        (pipeline.path / stage.name / "mark").write_text(stage.name)
        if stage.is_program:
            pipeline.folder(stage).exit_file.write_text("0")
        for run in pipeline.runs(stage):
            with run.editing() as record:
                record.status = "finished"


def marked(pipeline):
    return sorted(path.parent.name for path in pipeline.path.glob("*/mark"))


def test_an_override_goes_to_the_stages_that_have_its_key(make):
    pipeline = make(
        "a: train experiment=tiny optimizer=sgd launcher.cpus=2\n"
        "b: train experiment=tiny lr=0.5\n"
        "c: eval ${stage:a}\n"
        "d: eval ${stage:a} data.val=3\n"
        "e: run launcher.memory=1G echo lr=1 launcher.cpus=9 ${stage:e}\n",
        *("b:lr=0.2", "lr=0.1", "optimizer.momentum=0.5", "data.val=4", "model.dropout=0"),
        *("launcher.ranks=2", "launcher.time=5", "e:launcher.time=7"),
    )
    a, b = (Run(f"out/{name}").config() for name in "ab")
    assert (a["lr"], a["optimizer"]["momentum"], a["launcher"]["cpus"]) == (0.1, 0.5, 2)
    assert (b["lr"], b["optimizer"].get("momentum"), b["launcher"]["cpus"]) == (0.2, None, None)
    assert a["model"]["dropout"] == b["model"]["dropout"] == 0
    stages = pipeline.read().stages
    assert stages["c"].arguments == [str(pipeline.path / "a")]
    assert stages["d"].arguments[1:] == ["data.val=3", "data.val=4"]
    assert stages["e"].arguments == ["echo", "lr=1", "launcher.cpus=9", str(pipeline.path / "e")]
    asked = stages["e"].config["launcher"]
    assert (asked["memory"], asked["time"], asked["cpus"], asked["ranks"]) == ("1G", 7, None, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train experiment=tiny init.path=${stage:pre} batch_sise=3", "Did you mean batch_size"),
        ("train experiment=tiny init.path=${stage:pre} model.widht=3", "Did you mean model.width"),
        ("train experiment=tiny init.path=${stage:pre} data.path=gone.txt", "cannot read gone.txt"),
        ("train experiment=tiny init.path=${stage:pre} components.a.match=haed.*", "haed"),
        ("train init.path=${stage:pre} data.val_path=gone", "data.val_path=gone matches no file"),
        ("train init.path=${stage:pre} task=mine eval.metric=val_loss", "Try val/loss"),
        ("train data.path=${stage:prep}/a.txt init.path=gone", "init.path=gone does not exist"),
        ("train data.path=${stage:rows}/row.jsonl", "not made by rows, which writes rows.jsonl"),
        ("train init.path=${stage:last}", "folder of last, which holds no run"),
        ("train data.path=${stage:last}/a.txt", "a.txt does not exist"),
        ("train init.path=${stage:pre}/best", "best is no run or checkpoint of pre"),
        ("train init.path=${stage:pre}/run_0", "run_0 is no run or checkpoint of pre"),
        ("train experiment=finetune_chat data.path=${stage:prep} model.name=./gone", "gone does not exist"),
        ("predict ${stage:pre} a.jsonl data=chat data.path=mine.py data.template=a.jinja", "does not exist"),
        ("train seed=0,1", "Add -m"),
        ("train run.dir=elsewhere", "its folder is in the pipeline's"),
        ("train --cfg job", "trains nothing"),
        ("eval ${stage:rows}", "folder of rows, which holds no run"),
        ("eval ${stage:pre} --checkpoint bset", "no checkpoint bset"),
        ("eval gone", "gone does not exist"),
        ("eval ${stage:pre} --splitt test", "--splitt"),
        ("eval ${stage:pre} --split tset", "no split tset"),
        ("eval ${stage:pre} data.sise=3", "Did you mean data.size"),
        ("eval ${stage:prep}/run batch_sise=3", "Did you mean batch_size"),
        ("predict ${stage:pre} ${stage:last}/a.csv", "ends in .jsonl"),
        ("predict ${stage:pre} a.jsonl data=prompts", "data.path needs a value"),
        ("predict ${stage:pre} a.jsonl data=prompts data.path=gone.jsonl", "matches no file"),
        ("export ${stage:pre} ${stage:last}", "taken by its own log"),
        ("export ${stage:pre} conf", "holds other files"),
        ("export ${stage:pre} a.pt", "cannot be the export"),
        ("run cat ${stage:rows}/rows.json", "not made by rows"),
        ("run no-such-program", "there is no program no-such-program"),
        (f"run {PYTHON} gone.py", "gone.py does not exist"),
        (f"run {PYTHON} -u gone.py", "gone.py does not exist"),
        ("run env A=1 bash -e gone.sh", "gone.sh does not exist"),
        ("run launcher.tmie=5 true", "Did you mean launcher.time"),
        ("run launcher.ranks=2 true", "is one process"),
        ("run true --api-key=sk-proj-0123456789abcdefghijklmn", "password or token"),
    ],
)
def test_a_mistake_in_the_last_stage_is_refused_before_anything_is_made(make, line, message):
    earlier = (
        "pre: train experiment=tiny\nprep: run true\nrows: predict ${stage:pre} ${stage:rows}/rows.jsonl\n"
    )
    with pytest.raises(InputError, match=f"^Stage last: .*{message}"):
        make(f"{earlier}last: {line}\n")
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("tuen:lr=1", "tuen, which is no stage. Did you mean tune"),
        ("lrr=1", "Stage pre: lrr is not a setting"),
        ("other:lr=1", "Stage other: it has no lr"),
        ("pre:init.path=${stage:score}", "cycle"),
        ("run.dir=conf", "holds other files"),
    ],
)
def test_a_wrong_override_is_refused(make, override, message):
    with pytest.raises(InputError, match=message):
        make(STUDY, override)


def test_what_the_cluster_would_refuse_of_the_last_stage_is_refused_at_once(make, monkeypatch):
    Path("bin").mkdir()
    Path("bin/sbatch").write_text(
        '#!/bin/sh\ncase "$*" in *nowhere*) echo "sbatch: error: invalid partition" >&2; exit 1;; esac\n'
    )
    Path("bin/sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path("bin").absolute()), prepend=":")
    with pytest.raises(InputError, match=r"Stage b: .*invalid partition"):
        make("a: run true\nb: run launcher.partition=nowhere true ${stage:a}\n", "launcher=slurm")


def test_a_model_of_plain_torch_is_not_exported_to_a_folder(make):
    with pytest.raises(InputError, match=r"Stage b: a folder is for a Hugging Face model, and .*GPT is none"):
        make("a: train data.path=mine.py\nb: export ${stage:a} ${stage:b}/folder\n")


def test_what_an_earlier_stage_makes_is_not_looked_for(make, caplog):
    pipeline = make(
        "prep: run cp a made/b.txt ${stage:prep}\n"
        "one: train experiment=tiny data.path=${stage:prep}/a.txt\n"
        "two: train experiment=tiny data.path=made/b.txt vars.after=${stage:prep}\n"
        "model: export ${stage:one} ${stage:model}/folder\n"
        "mix: train experiment=pretrain data.tokenizer=${stage:model}/folder\n"
        "chat: train experiment=finetune_chat model.name=${stage:model}/folder data.path=${stage:prep}/c.jsonl\n",
        "data.sources.web.path=${stage:prep}/web",
    )
    assert pipeline.read().stages["chat"].parents == ["model", "prep"]
    assert Run("out/mix").config()["data"]["sources"] == {"web": {"path": str(pipeline.path / "prep/web")}}
    assert not [each.message for each in caplog.records if each.levelno >= logging.WARNING]


def test_a_group_that_a_prediction_chooses_is_written_out_for_its_job(make):
    words = "data.path=mine.py data=prompts hooks=[ema] --split test"
    pipeline = make(
        f"pre: train experiment=tiny\nrows: predict ${{stage:pre}} a.jsonl {words}\n", "data.field=q"
    )
    stored = Composed(Run("out/pre").config(), {})
    composer = Composer()
    typed = composer.change(stored, composer.parse([*words.split()[:3], "data.field=q"]))
    given = composer.parse(
        parser_of("predict").parse_intermixed_args(pipeline.read().stages["rows"].arguments).overrides
    )
    assert not any(map(composer.is_for_hydra, given))
    assert composer.change(stored, given) == typed


def test_a_dry_run_gives_the_order_and_the_cost_and_makes_nothing(make, caplog):
    search = "search: train -m experiment=tiny init.path=${stage:pre} lr=1,2,3 search.rungs=[4]\n"
    assert make(search + STUDY, "launcher.dry_run=true", "tune:duration=2ep") is None
    text = "\n".join(caplog.messages)
    headings = [line for line in text.splitlines() if line[0].isdigit()]
    assert headings == [
        "1. pre",
        "2. search, after pre",
        "3. other",
        "4. tune, after pre",
        "5. score, after tune",
    ]
    # 12, then 3 * 4 + 8, then 2 runs of 2 epochs of 22 samples in batches of 6.
    assert f"In all: 6 runs, {12 + 20 + 16} updates." in text
    assert not Path("out").exists()


def test_changed_words_make_only_that_stage_and_those_after_it_again(make, caplog):
    pipeline = make(STUDY)
    identity = pipeline.read().id
    finish(pipeline)
    make(STUDY, "launcher.time=5", "lr=0.01")
    assert marked(pipeline) == ["other", "pre", "score", "tune"]

    make(STUDY, "tune:lr=0.5")
    assert marked(pipeline) == ["other", "pre", "score.old_1", "tune.old_1"]
    assert {"  - lr: 0.01", "  + lr: 0.5", "Stage score follows tune, and runs again."} <= set(
        caplog.messages
    )
    assert [Run(f"out/{name}/run_1").config()["lr"] for name in ("tune.old_1", "tune")] == [0.01, 0.5]
    assert pipeline.read().id == identity

    finish(pipeline)
    make(STUDY.replace("seed=0,1", "seed=0").replace("other: run true\n", ""), "tune:lr=0.5")
    assert marked(pipeline) == [
        "other.old_1",
        "pre",
        "score.old_1",
        "score.old_2",
        "tune.old_1",
        "tune.old_2",
    ]


@pytest.mark.slow
def test_an_edited_preset_is_a_change_and_a_resumed_run_is_none(make):
    pipeline = make(STUDY)
    finish(pipeline)
    Run("out/pre").change_config({**Run("out/pre").config(), "duration": 20})
    make(STUDY)
    assert marked(pipeline) == ["other", "pre", "score", "tune"]
    Path("conf/model/mine.yaml").write_text("_target_: mine.Net\nwidth: 4\n")
    make(STUDY)
    assert marked(pipeline) == ["other", "pre.old_1", "score.old_1", "tune.old_1"]


@pytest.mark.slow
def test_a_run_that_was_extended_does_not_pass_for_one_of_that_length(make):
    pipeline = make(STUDY)
    finish(pipeline)
    with Run("out/pre").editing() as record:
        record.attempts.append(Attempt("a", "node", 1, 0, 0, step=12, status="finished"))
    Run("out/pre").change_config({**Run("out/pre").config(), "duration": 20})
    shutil.rmtree("out/other")
    make(STUDY, "pre:duration=20")
    assert marked(pipeline) == ["pre.old_1", "score.old_1", "tune.old_1"]
    assert Path("out/other").is_dir()


def test_a_stage_that_waits_takes_new_resources_and_one_at_work_is_not_replaced(make):
    pipeline = make(STUDY)
    status.enqueue(Run("out/pre"))
    make(STUDY, "launcher.time=5")
    assert [Run(f"out/{name}").config()["launcher"]["time"] for name in ("pre", "tune/run_0")] == [None, 5]
    with pytest.raises(InputError, match=r"Stage pre has changed, but is still queued.*onward stop out/pre"):
        make(STUDY, "lr=0.5")
    make(STUDY, "tune:lr=0.5")
    assert [run.config()["lr"] for run in pipeline.runs(pipeline.read().stages["tune"])] == [0.5, 0.5]
    assert status.read(Run("out/pre")) == "queued"


@pytest.mark.slow
@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_a_pipeline_that_is_moved_or_copied_uses_its_own_folders(make, monkeypatch, move):
    monkeypatch.setattr(pipelines.mirror, "close_sweep", lambda path: None)
    study = "a: run test -e mended\nb: run cp -r ${stage:a} ${stage:b}/c\n"
    assert pipelines.start(make(study)) == 1
    move("out", "out 2")
    Path("mended").touch()
    assert pipelines.start(Pipeline("out 2"), None, []) == 0
    assert Path("out 2/b/c/exit_code").read_text() == "0"
    assert not Path("out/b/c").exists()


def test_a_move_repeats_no_stage_and_those_that_wait_start_from_the_new_place(make):
    finish(make(STUDY))
    with Run("out/tune/run_0").editing() as record:
        record.checkpoint_step = 12
    with Run("out/tune/run_1").editing() as record:
        record.status = "paused"
    shutil.move("out", "out,2")
    pipeline = make(STUDY, folder="'out,2'")
    assert marked(pipeline) == ["other", "pre", "score", "tune"]
    paths = [Run(f"out,2/tune/run_{n}").config()["init"]["path"] for n in (0, 1)]
    assert paths == [str(Path(each).absolute()) for each in ("out/pre", "out,2/pre")]
    assert pipeline.read().stages["score"].arguments == [str(pipeline.path / "tune")]


def test_a_resume_does_not_make_a_lost_stage_again_behind_the_back_of_those_that_used_it(make):
    pipeline = make("a: run true\nb: run true ${stage:a}\n")
    finish(pipeline)
    shutil.move("out/a", "out/a.mine")
    with pytest.raises(InputError, match=r"lacks the folder of a.*run.dir=out"):
        pipelines.start(pipeline, None, [])


def test_a_resume_with_other_words_gives_the_command_that_keeps_the_launchs_overrides(make):
    with pytest.raises(InputError) as refusal:
        pipelines.start(make("a: run true\n", "a:launcher.time=5", folder="'o,t'"), None, ["a:lr=1"])
    typed = shlex.split(str(refusal.value).partition("with it: ")[2])
    assert typed == ["onward", "pipeline", "study", "a:launcher.time=5", "run.dir='o,t'", "a:lr=1"]


@pytest.mark.slow
def test_a_stage_takes_no_runs_from_a_train_command(make, project):
    finish(make(STUDY))
    refused = project.onward("train", "-m", "experiment=tiny", "seed=2", "run.dir=out/tune", code=2)
    assert "belongs to the stage tune" in refused.text
    assert not Path("out/tune/run_2").exists()


def test_a_finished_stage_forgets_a_parent_that_has_left(make):
    finish(make("a: run true\nb: run launcher.setup='ls ${stage:a}' true\n"))
    assert make("b: run true\n").read().stages["b"].parents == []


class Killed(BaseException):
    pass


@pytest.mark.slow
def test_a_kill_at_any_rename_of_a_change_loses_nothing(make, monkeypatch):
    pipeline = make(STUDY)
    finish(pipeline)
    shutil.copytree("out", ".before", symlinks=True)
    rename = disk.rename
    for allowed in range(100):
        left = iter(range(allowed))

        def dying(source, target, left=left):
            if next(left, None) is None:
                raise Killed
            rename(source, target)

        with monkeypatch.context() as patch:
            patch.setattr(disk, "rename", dying)
            patch.setattr(files, "_discard", lambda draft: None)
            try:
                make(STUDY, "tune:lr=0.5")
                break
            except Killed:
                pass
        listed = pipeline.read().stages
        assert all(map(pipeline.is_finished, listed.values()))  # so no hand-over starts half a stage
        assert {*listed, *pipeline.read().unmade} == {"pre", "other", "tune", "score"}
        make(STUDY, "tune:lr=0.5")
        assert marked(pipeline) == ["other", "pre", "score.old_1", "tune.old_1"]
        assert [run.config()["lr"] for run in pipeline.runs(pipeline.read().stages["tune"])] == [0.5, 0.5]
        shutil.rmtree("out")
        shutil.copytree(".before", "out", symlinks=True)
    assert 8 < allowed < 99


@pytest.mark.slow
def test_a_study_gives_what_its_commands_give_when_they_are_typed(project):
    """In a folder whose name Hydra and a shell would both take apart, with data that a stage makes."""
    Path("questions.txt").write_text("for x\nclass\n")
    Path("write.py").write_text("import sys\nopen(sys.argv[1], 'w').write(open('mine.py').read())\n")
    Path("count.py").write_text("import sys\nprint(len(open(sys.argv[1]).readlines()), sys.argv[2:])\n")
    Path("conf/experiment/small.yaml").write_text(
        "model: {layers: 1, width: 16, heads: 2}\ndata: {context: 16}\n"
        "task: {sample_tokens: 0, predict_tokens: 4}\n"
        "duration: 3\nbatch_size: 4\neval: {every: null, batches: 1}\nmlflow: {live: false}\n"
    )
    lines = {
        "text": f"run {PYTHON} write.py ${{stage:text}}/a.txt",
        "pre": "train experiment=small data.path=${stage:text}/a.txt data_seed=3",
        "tune": "train -m experiment=small init.path=${stage:pre} data.path=mine.py seed=1,2",
        "rows": "predict ${stage:tune} ${stage:rows}/rows.jsonl data=prompts data.path=questions.txt",
        "model": "export ${stage:tune} ${stage:model}/weights.safetensors",
        "score": f"run {PYTHON} count.py ${{stage:rows}}/rows.jsonl '$HOME *'",
    }
    write(json.dumps(lines))
    folder = Path("""it's "a", ${lr} [$x]""")
    project.onward("pipeline", "study", f"run.dir={resolvers.quoted(trees.escape(str(folder)))}")

    for name, line in list(lines.items())[1:-1]:
        line = re.sub(r"\$\{stage:(\w+)\}", r"typed/\1", line.replace("${stage:text}/a.txt", "mine.py"))
        project.onward(*line.split(), *[f"run.dir=typed/{name}"] * line.startswith("train"))
    for run in ("pre", "tune/run_0", "tune/run_1"):
        support.assert_same(folder / run, Path("typed", run))
    with support.reading(folder / "tune/run_0") as reader:
        assert reader.state("data_seed") == 3
    assert (folder / "rows/rows.jsonl").read_bytes() == Path("typed/rows/rows.jsonl").read_bytes()
    support.assert_equal(*(load_file(Path(each, "model/weights.safetensors")) for each in (folder, "typed")))
    assert "2 ['$HOME *']" in (folder / "score/logs/rank_0.out").read_text()
