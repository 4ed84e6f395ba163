"""Reads a pipeline's file into its stages' words, puts them in order, and fills in `${stage:NAME}`."""

import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

import yaml

from onward.config import options, trees, yaml_files
from onward.config.resolvers import quoted
from onward.errors import InputError, suggest

KINDS = ("train", "eval", "predict", "export", "run")

_NAME = r"\w[\w-]{0,63}"
# The pipeline's own folder, and those in which no command looks for runs.
_RESERVED = ("code", "__pycache__", "node_modules", "site-packages", "mlruns", "mlartifacts")
_REFERENCE = re.compile(r"\$\{stage:([^{}]*)\}")
_MISSPELT = re.compile(r"(?i)\$\{\s*stages?\s*[:.]|\$stage:")
_FOR_ONE_STAGE = re.compile(rf"({_NAME}):(.+)", re.DOTALL)
_OVERRIDE = re.compile(r"\+{0,2}[\w.@/][\w.@/-]*=")
_NESTED = re.compile(r"[\[{]|\w+\(")
# One value of an override: in quotes, or up to the next of some marks.
_VALUE = r"""\s*(?:'(?:\\.|[^'])*'|"(?:\\.|[^"])*")|(?:\$\{[^{}]*\}|[^%s])+"""


def find(name: str) -> Path:
    """`name` is that of a file in conf/pipeline, or a file's own path."""
    if name.endswith((".yaml", ".yml")) and Path(name).is_file():
        return Path(name)
    for folder in options.search_path():
        if (path := folder / "pipeline" / f"{name.removesuffix('.yaml')}.yaml").is_file():
            return path
    cure = suggest(name, options.files("pipeline"))
    raise InputError(f"There is no pipeline {name} (conf/pipeline/{name}.yaml). {cure}")


@contextmanager
def naming(stage: str) -> Iterator[None]:
    """Whatever is refused inside names the stage."""
    try:
        yield
    except InputError as error:
        raise InputError(f"Stage {stage}: {error}") from None


def read(path: Path) -> dict[str, list[str]]:
    """Each stage's words, of which the first is its kind."""
    text = yaml_files.read_text(path)
    try:
        tree = yaml_files.parse(text, path)
    except InputError as error:
        hint = " A line with `: ` in it needs quotes, and so does a word with ${ or a comma in a [list]."
        raise InputError(
            f"{error}{hint * ('not allowed' in str(error) or 'expected' in str(error))}"
        ) from None
    if not tree:
        raise InputError(f"{path} has no stages. Give each a line, as in `pre: train lr=1e-3`.")
    stages: dict[str, list[str]] = {}
    for name, command in yaml.load(text, yaml.BaseLoader).items():  # so 1.10, no and null stay text
        with naming(name):
            _check_name(name, stages)
            stages[name] = _split(command)
    return stages


def _check_name(name: str, others: Iterable[str]) -> None:
    if not re.fullmatch(_NAME, name):
        raise InputError("its name is that of its folder. Use up to 64 letters, digits, _ and -.")
    if name.casefold() in _RESERVED:
        raise InputError(f"the folder {name} has another use. Rename the stage.")
    if twins := [each for each in others if each.casefold() == name.casefold()]:
        raise InputError(f"on some disks it would share a folder with {twins[0]}. Rename one of them.")


def _split(command: Any) -> list[str]:
    if isinstance(command, str) and "\xa0" in command:
        raise InputError("its line has a no-break space. Use a plain one, or keep it in a list of words.")
    try:
        words = shlex.split(command.replace("\\\n", "")) if isinstance(command, str) else command
    except ValueError as error:
        raise InputError(
            f"its line cannot be split: {str(error).lower()}. If a word has a # after a space, "
            "put the whole line in quotes, or write a list of words."
        ) from None
    if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
        raise InputError("a stage is a line, such as `train lr=1e-3`, or a list of words. Write it as one.")
    words = words[1:] if words[:1] == ["onward"] else words
    if not words or words[0] not in KINDS:
        first = words[0] if words else ""
        raise InputError(f"its first word, {first!r}, is no kind of stage. {suggest(first, KINDS)}")
    if any("\0" in word for word in words):
        raise InputError("a word has a null character, which no program can be given. Remove it.")
    return words


def route(typed: Iterable[str], stages: Iterable[str]) -> tuple[list[str], dict[str, list[str]]]:
    """The overrides that name no stage, and by stage those that do."""
    plain = []
    own: dict[str, list[str]] = {name: [] for name in stages}
    for word in typed:
        if not (match := _FOR_ONE_STAGE.fullmatch(word)):
            plain.append(word)
        elif match[1] in own:
            own[match[1]].append(match[2])
        else:
            raise InputError(f"{word} is for {match[1]}, which is no stage. {suggest(match[1], own)}")
    return plain, own


def references(words: Iterable[str]) -> list[str]:
    """The stages whose folders the words name."""
    return list(dict.fromkeys(name for word in words for name in _REFERENCE.findall(word)))


def order(stages: Mapping[str, list[str]]) -> list[str]:
    """As in the file, but that each comes after those that it names."""
    parents = {name: [each for each in references(words) if each != name] for name, words in stages.items()}
    for name, words in stages.items():
        with naming(name):
            if wrong := [word for word in words if _MISSPELT.search(_REFERENCE.sub("", word))]:
                raise InputError(
                    f"{wrong[0]} names no stage's folder. Write ${{stage:NAME}}, with no spaces."
                )
            if unknown := [each for each in parents[name] if each not in stages]:
                raise InputError(f"there is no stage {unknown[0]}. {suggest(unknown[0], stages)}")
    try:
        TopologicalSorter(parents).prepare()
    except CycleError as error:
        cycle = " waits for ".join(reversed(error.args[1]))
        raise InputError(f"The stages form a cycle: {cycle}. Take a ${{stage:...}} out of one.") from None
    ordered: list[str] = []
    while left := [name for name in stages if name not in ordered]:
        ordered.append(next(name for name in left if set(parents[name]) <= set(ordered)))
    return ordered


def with_references(node: Any, places: Iterable[str], fill: Callable[[str], str] = str) -> Any:
    """Each text in `node` that names a stage's folder in one of `places` gets `${stage:NAME}` back, for `fill`."""
    if isinstance(node, Mapping):
        return {key: with_references(value, places, fill) for key, value in node.items()}
    if isinstance(node, list | tuple):
        return [with_references(item, places, fill) for item in node]
    if not isinstance(node, str):
        return node
    either = "|".join(map(re.escape, sorted(places, key=len, reverse=True)))
    text, count = re.subn(rf"(?<![\w.-])(?:{either})/({_NAME})", r"${stage:\1}", node)
    return fill(text) if count else node


def with_folders(word: str, pipeline: Path) -> str:
    """For a word that is taken as it is."""
    return _REFERENCE.sub(lambda match: str(pipeline / match[1]), word)


def with_quoted_folders(word: str, pipeline: Path) -> str:
    """For a word that may be an override, where Hydra would read a folder's comma, quote or `${` as its own."""
    head = _OVERRIDE.match(word)
    if not head or re.fullmatch(r"[\w/.-]+", str(pipeline), re.ASCII):
        return with_folders(word, pipeline)
    value = word[head.end() :]

    def fill(match: re.Match[str]) -> str:
        text = match[0].strip()
        if not _REFERENCE.search(text):
            return match[0]
        key = re.match(r"\w+:" if value.startswith("{") else "", text)
        text = text[key.end() :].strip() if key else text
        text = text[1:-1] if text[0] in "'\"" else text
        return (key[0] if key else "") + quoted(with_folders(text, Path(trees.escape(str(pipeline)))))

    marks = r""",\[\]{}()'\"""" if _NESTED.match(value) else ","
    return head[0] + re.sub(_VALUE % marks, fill, value)
