"""A pipeline's file gives its stages' words as they were typed, and their order."""

from pathlib import Path

import pytest

from onward.config import pipeline_file, resolvers
from onward.config.composing import Composer
from onward.errors import InputError


def read(text, encoding="utf-8"):
    Path("study.yaml").write_bytes(text.encode(encoding))
    return pipeline_file.read(Path("study.yaml"))


def test_words_stay_text_in_a_line_and_in_a_list():
    stages = read(
        "1: run echo 'a b' $HOME * ; \"it's\" 1.10\n"
        "no: [run, echo, 1.10, 1e-3, no, null, 010, '', 'a, b']\n"
        "long: |\n  onward train lr=1 \\\n    seed=2\n"
    )
    assert stages == {
        "1": ["run", "echo", "a b", "$HOME", "*", ";", "it's", "1.10"],
        "no": ["run", "echo", "1.10", "1e-3", "no", "null", "010", "", "a, b"],
        "long": ["train", "lr=1", "seed=2"],
    }


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_the_same(encoding):
    text = "# A study\r\n\r\na: |\r\n  train lr=1 \\\r\n  seed=2\r\nb: run echo é  # says so\r\n"
    assert read(text, encoding) == {"a": ["train", "lr=1", "seed=2"], "b": ["run", "echo", "é"]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no stages"),
        ("a: train\na: train", "line 2: a is set twice"),
        ("tune: train\nTune: train", "Stage Tune: .* share a folder with tune"),
        ("Code: train", "Stage Code: the folder Code has another use"),
        ("pipeline.json: train", "Stage pipeline.json: its name"),
        ("../a: train", "Stage ../a: its name"),
        ("a: trian lr=1", "Stage a: .* Did you mean train"),
        ("a: run echo one\xa0two", "Stage a: .* no-break space"),
        ("a:", "Stage a: .* no kind of stage"),
        ("a: {train: x}", "Stage a: a stage is a line"),
        ("a: run echo 'one #2'", "Stage a: .* no closing quotation"),
        ("a: run cat ${stage:pr}\npre: train", "Stage a: there is no stage pr. Did you mean pre"),
        ("a: run echo 'a: b'", "line 1: .* needs quotes"),
        ("a: [run, cat, ${stage:a}]", "line 1: .* needs quotes"),
        ("a: run cat ${stages:pre}\npre: train", r"Stage a: .* Write \$\{stage:NAME\}"),
        ("a: run cat ${stage:b}\nb: run cat ${stage:c}\nc: run cat ${stage:a}", "a waits for b waits for c"),
    ],
)
def test_a_mistake_names_its_stage(text, message):
    with pytest.raises(InputError, match=message):
        pipeline_file.order(read(text))


def test_a_stage_follows_those_that_it_names_and_not_itself():
    stages = read("c: run x ${stage:b} ${stage:c}\na: train\nb: run x ${stage:a}\nd: train")
    assert pipeline_file.order(stages) == ["a", "b", "c", "d"]


@pytest.mark.parametrize("name", ["plain", "a b", "a,b", 'it\'s "so"', "${lr} $x", "[a]{b}(c)=é\\"])
def test_a_folder_reaches_an_override_whole(name):
    folder = Path("/runs", name)
    composer = Composer()

    def values(value):
        word = pipeline_file.with_quoted_folders(f"vars.x={value}", folder)
        points = composer.reader.grid([word])
        return [resolvers.resolve(composer.compose(each).config)["vars"]["x"] for each in points]

    a, b = f"{folder}/a", f"{folder}/b"
    assert values("${stage:a}/step_${seed}.txt") == [f"{a}/step_0.txt"]
    assert values("'${stage:a}/x, y'") == [f"{a}/x, y"]
    assert values("${stage:a},${stage:b}") == [a, b]
    assert values("[${stage:a}/x, ${stage:b}, 3]") == [[f"{a}/x", b, 3]]
    assert values("{one:${stage:a},two:[${stage:b}]}") == [{"one": a, "two": [b]}]
    assert values("${stage:a}/it's (1).txt") == [f"{a}/it's (1).txt"]
