"""The manual's examples run, and its tables and links are true."""

import json
import re
import shlex
import subprocess

import pytest

from onward.settings import fields
from onward.settings.schema import Settings
from support import ROOT, curves, record, weights

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_table_of_keys_is_the_schema():
    table = (ROOT / "docs/configuration.md").read_text().split("## Keys")[1].split("##")[0]
    shown = re.findall(r"^\| `(.*?)` \| `(.*?)` \| (.*) \|$", table, re.MULTILINE)
    described = fields.describe(Settings).items()
    assert shown == [
        (key, value if isinstance(value, str) else json.dumps(value), text)
        for key, (value, text) in described
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", each.lower().replace(" ", "-")) for each in headings], (
                anchor
            )


def test_the_readmes_own_model_learns(project):
    (project / "mine.py").write_text(blocks("README.md", "python")[0])
    setup, train, _ = blocks("README.md", "bash")[-1].splitlines()
    subprocess.run(["bash", "-c", setup], check=True)
    project.onward(*shlex.split(train)[1:], "mlflow.live=false")
    assert record(project / "runs/mine/run_0")["best"]["value"] < 0.02


def test_the_script_learns():
    exec(blocks("docs/your-own.md", "python")[0].replace("run=", "mlflow={'live': False}, run="), {})
    assert record("out")["best"]["value"] > 0.9


def test_the_config_examples_train(project):
    (project / "conf/experiment/mine.yaml").write_text(blocks("docs/configuration.md", "yaml")[0])
    short = ["duration=10", "log.every=1", "eval.batches=1", "mlflow.live=false"]
    project.onward("train", "experiment=mine", "data=mine", "task=mine", "run.dir=wide", *short)
    assert weights(project / "wide")["stem.weight"].shape == (256, 6)
    (project / "conf/experiment/parts.yaml").write_text(blocks("docs/optimizers.md", "yaml")[0])
    project.onward("train", "experiment=parts", "model.tied=false", "batch_size=2", "run.dir=parts", *short)
    assert [rate > 0 for rate in curves(project / "parts")["lr/body"].values()] == [
        False,
        *[True] * 7,
        False,
        False,
    ]
    project.train("other", *shlex.split(blocks("docs/optimizers.md", "bash")[0])[2:])
    assert max(curves(project / "other")["lr/default"].values()) == pytest.approx(0.01, rel=0.1)
