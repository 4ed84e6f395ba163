"""A pipeline's stages as they are wanted: which overrides each one gets, and the configs that result."""

import os
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from onward.config import options, pipeline_file, resolvers, targets, trees
from onward.config.composing import Composed, Composer
from onward.config.schema import OBJECT_KEYS, Settings
from onward.errors import InputError
from onward.launch import checks, wanted
from onward.launch.plan import Plan, Wanted, plan
from onward.results.checkpoint_source import CheckpointSource, keys_of
from onward.run.directory import Run
from onward.run.pipeline import Stage

# Reads the words of a stage of some kind. For `train`, the result has Hydra's flags and a `composer`.
Parse = Callable[[str, list[str]], Namespace]

_SCORING = ("eval", "predict")
_PLACING = ("run", "run.root", "run.dir")
_RANKS = ("launcher.ranks", "launcher.nodes")
_OPEN_SECTIONS = (*OBJECT_KEYS, "optimizer", "scheduler", "components")  # their keys differ among stages


@dataclass
class WantedStage:
    """What a stage is to be."""

    stage: Stage
    folder: Path
    flags: Namespace = field(default_factory=Namespace)  # its words, as its command reads them
    config: dict[str, Any] | None = None  # of its first run, or that with which it evaluates, if known
    runs: Wanted | None = None
    planned: Plan | None = None  # of those runs, as if they were new
    ancestors: dict[str, "WantedStage"] = field(default_factory=dict)

    @property
    def settings(self) -> Settings:
        """As far as they bear on launching."""
        return self.runs.settings if self.runs else checks.settings_of(trees.with_defaults(self.stage.config))

    @property
    def is_dry(self) -> bool:
        return self.planned.is_dry if self.planned else self.settings.launcher.dry_run

    @cached_property
    def earlier_outputs(self) -> list[Path]:
        """What its ancestors may write, going by their words. The launch directory itself tells nothing."""
        words: list[str] = []
        for each in self.ancestors.values():
            words += (
                each.stage.arguments[1:]
                if each.stage.kind == "run"
                else [getattr(each.flags, "out", None) or ""]
            )
        paths = (Run(part).path for word in words for part in (word, word.partition("=")[2]))
        return [path for path in dict.fromkeys(paths) if not Path.cwd().is_relative_to(path)]


class StageComposer:
    """Owns a pipeline's words, from its file and from the command, and composes its stages for a folder."""

    def __init__(self, name: str, typed: Sequence[str], parse: Parse) -> None:
        path = pipeline_file.find(name)
        self._parse = parse
        self._composer: Composer = parse("train", []).composer
        self._lines = pipeline_file.read(path)
        plain, self._typed = pipeline_file.route(typed, self._lines)
        self._composer.parse(plain, sweeping=True)
        placing = [word for word in plain if _section(word) == "run"]
        self._plain = [word for word in plain if word not in placing]
        self.command = [name, *(word for word in typed if word not in placing)]
        self.place = checks.settings_of(self._changed(None, [f"run.name={_text(path.stem)}", *placing])).run

    def _changed(self, config: dict[str, Any] | None, overrides: Sequence[str]) -> dict[str, Any]:
        stored = Composed(config or trees.with_defaults({}), {})
        return self._composer.change(stored, self._composer.parse(overrides)).config

    def compose(self, pipeline: Path) -> dict[str, WantedStage]:
        """Each after its parents."""
        own = {name: [*words, *self._typed[name]] for name, words in self._lines.items()}
        plain = self._route_to_training(own, pipeline)
        found: dict[str, WantedStage] = {}
        for name in pipeline_file.order({name: [*own[name], *plain.get(name, [])] for name in own}):
            kind, *words = self._lines[name]
            each = WantedStage(Stage(name, kind, words), pipeline / name)
            with pipeline_file.naming(name):
                if kind == "train":
                    self._compose_runs(each, plain[name])
                else:
                    self._compose_program(each, found)
                each.stage.parents = [n for n in pipeline_file.references(each.stage.words) if n != name]
                for parent in each.stage.parents:
                    if parent not in found:
                        raise InputError(
                            f"an override names {parent}, which is no earlier stage. Correct it."
                        )
                    each.ancestors |= {**found[parent].ancestors, parent: found[parent]}
            found[name] = each
        taken = {word for each in found.values() for word in each.stage.words}
        if unused := [word for word in self._plain if word not in taken]:
            raise InputError(f"No stage has {_key(unused[0])}. Check the key, or write STAGE:{unused[0]}.")
        return found

    def _route_to_training(self, own: Mapping[str, list[str]], pipeline: Path) -> dict[str, list[str]]:
        """A key that no stage has goes to all of these, which take it as new or say what is wrong with it."""
        configs = {}
        for name in [name for name, words in own.items() if words[0] == "train" and self._plain]:
            with pipeline_file.naming(name):
                flags = self._parse("train", _filled(self._lines[name][1:], pipeline))
                reader = flags.composer.reader
                chosen = [
                    word for word in self._plain if flags.composer.is_for_hydra(reader.parse(word, True))
                ]
                axes = reader.axes([*flags.overrides, *_filled([*chosen, *self._typed[name]], pipeline)])
                configs[name] = flags.composer.unresolved(list(map(reader.first_choice, axes)))
        chosen_for_scoring = {_key(word) for words in own.values() if words[0] in _SCORING for word in words}
        routed: dict[str, list[str]] = {name: [] for name in own}
        for word in self._plain:
            takers = [name for name in configs if _has(configs[name], _key(word))]
            takers = takers or [name for name in configs if _has(configs[name], _key(word), or_room=True)]
            for name in takers if takers or _section(word) in chosen_for_scoring else configs:
                routed[name].append(word)
        return routed

    def _compose_runs(self, each: WantedStage, plain: list[str]) -> None:
        stage = each.stage
        stage.words += [*plain, *self._typed[stage.name]]
        flags = each.flags = self._parse("train", _filled(stage.words, each.folder.parent))
        if placed := [word for word in flags.overrides if _key(word) in _PLACING]:
            raise InputError(
                f"its folder is in the pipeline's. Give {placed[0]} to `onward pipeline` instead."
            )
        composer = flags.composer
        overrides = [*flags.overrides, f"run.dir={_text(each.folder)}"]
        hydra, is_sweep = wanted.read_hydra(composer, overrides, flags.multirun)
        if is_sweep and (hydra.callbacks or not wanted.is_grid(hydra)):
            raise InputError("Hydra's sweepers and callbacks need a process that waits. Use search.trials.")
        if is_sweep:
            each.runs = wanted.sweep(composer, [*wanted.listed_overrides(hydra), *overrides])
        else:
            each.runs = wanted.train(composer.compose(composer.parse(overrides)))
        each.planned = plan(replace(each.runs, folder=None), {})
        each.config = each.planned.runs[0].composed.config

    def _compose_program(self, each: WantedStage, earlier: Mapping[str, WantedStage]) -> None:
        stage = each.stage
        pipeline = each.folder.parent
        typed = self._typed[stage.name]
        self._composer.parse(typed)
        if stage.kind == "run":  # all that follows the program's name is the program's
            start = next((n for n, word in enumerate(stage.words) if not _is_for_launcher(word)), None)
            if start is None:
                raise InputError("it names no program. Write one after `run`, as in `run python score.py`.")
            words = stage.words[start:]
            resources = stage.words[:start]
        else:
            words = [word for word in stage.words if not _is_for_launcher(word)]
            resources = list(filter(_is_for_launcher, stage.words))
        lone = () if stage.kind == "predict" else _RANKS  # the others do not divide their work
        resources += [word for word in self._plain if _is_for_launcher(word) and _key(word) not in lone]
        resources += filter(_is_for_launcher, typed)
        if several := [word for word in resources if _key(word) in lone and not word.endswith("=1")]:
            raise InputError(f"`{stage.kind}` is one process. Leave out {several[0]}.")
        typed = [word for word in typed if not _is_for_launcher(word)]
        if typed and stage.kind not in _SCORING:
            raise InputError(f"it has no {_key(typed[0])}, but only launcher keys. Change its line instead.")
        if stage.kind == "run":
            stage.arguments = [pipeline_file.with_folders(word, pipeline) for word in words]
        else:
            stage.arguments = _filled([*words, *typed], pipeline)
            each.flags = self._parse(stage.kind, stage.arguments)
        if stage.kind in _SCORING:
            words = self._compose_scoring(each, words, typed, earlier)
        stage.words = [*resources, *words] if stage.kind == "run" else [*words, *resources]
        whole = self._composer.unresolved(self._composer.parse(_filled(resources, pipeline)))
        section = self._changed(whole | dict.fromkeys(("model", "data", "task", "hooks")), [])["launcher"]
        section |= {key.removeprefix("launcher."): 1 for key in lone}
        stage.config = {"launcher": section, "device": (each.config or {}).get("device", "auto")}
        stage.workdir = os.getcwd()

    def _compose_scoring(
        self, each: WantedStage, words: list[str], typed: list[str], earlier: Mapping[str, WantedStage]
    ) -> list[str]:
        """Returns its words with the overrides. What it inherits from a stage has reached it through that."""
        flags = each.flags
        plain = [word for word in self._plain if _section(word) not in ("launcher", "experiment")]
        path = Run(flags.run).path
        base = None  # if a program is to make the run
        if source := next((other for other in earlier.values() if path.is_relative_to(other.folder)), None):
            base = source.config if source.runs else None
            own = tuple(f"{key}." for key in keys_of(flags.overrides))
            plain = [word for word in plain if f"{_key(word)}.".startswith(own)]
        elif path.exists():
            trained = CheckpointSource.open(flags.run, flags.checkpoint)
            trained.require_buildable()
            base = trained.checkpoint.config()
        chosen = [word for word in [*words, *plain, *typed] if self._is_choice(word)]
        fresh = self._composer.base(self._composer.parse(chosen)).job
        groups = {_key(word): fresh.get(_key(word), {}) for word in chosen}
        words = [*words, *(word for word in plain if _has((base or {}) | groups, _key(word))), *typed]

        # A job has no conf/ as it is today, so each choice is written out. Hooks would else be merged.
        written = [f"~hooks.{name}" for name in (base or {}).get("hooks") or () if "hooks" in groups]
        written += [f"{group}={resolvers.literal(node)}" for group, node in groups.items()]
        rest = _filled([word for word in words if word not in chosen], each.folder.parent)
        first = self._parse(each.stage.kind, rest).overrides[:1]
        place = rest.index(first[0]) if first else len(rest)
        each.stage.arguments = [*rest[:place], *written, *rest[place:]]
        each.flags = self._parse(each.stage.kind, each.stage.arguments)
        known = [word for word in each.flags.overrides if base or _section(word) not in OBJECT_KEYS]
        config = self._changed(base, known)
        checks.settings_of(config)
        each.config = config if base else None
        return words

    def _is_choice(self, word: str) -> bool:
        """Whether it names a file for one of the groups that a run which exists can be given anew."""
        is_group = "=" in word and _key(word) in (*options.TARGET_GROUPS, "hooks")
        return is_group and self._composer.is_for_hydra(self._composer.reader.parse(word))


def _has(config: Mapping[str, Any], key: str, *, or_room: bool = False) -> bool:
    """Whether the key is set, or is an argument that its `_target_` takes.

    With `or_room`, also if it would be a new entry in such an argument, as a source is in `data.sources`.
    """
    node: Any = config
    section = trees.section(key)
    for depth, name in enumerate(key.split(".") if "." in key and section in _OPEN_SECTIONS else ()):
        if isinstance(node, Mapping) and name in node:
            node = node[name]
        elif isinstance(node, Mapping) and "_target_" in node:
            return name in targets.inherited_parameters(targets.locate(node["_target_"], section))
        else:
            return isinstance(node, list) or (or_room and depth > 1)
    return True


def _key(word: str) -> str:
    return keys_of([word])[0]


def _section(word: str) -> str:
    return trees.section(_key(word))


def _is_for_launcher(word: str) -> bool:
    return ("=" in word or word.startswith("~")) and _section(word) == "launcher"


def _filled(words: Sequence[str], pipeline: Path) -> list[str]:
    return [pipeline_file.with_quoted_folders(word, pipeline) for word in words]


def _text(value: object) -> str:
    return resolvers.quoted(trees.escape(str(value)))
