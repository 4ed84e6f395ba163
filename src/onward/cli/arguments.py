"""The commands and their flags, and tab completion of them."""

import os
import re
from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, Namespace, RawDescriptionHelpFormatter
from contextlib import suppress
from typing import NoReturn

from onward.errors import InputError, suggest

_TRAIN = """\
examples:
  onward train lr=3e-4 duration=3ep           settings are key=value
  onward train model=mine data=mine           ./conf/model/mine.yaml, ...
  onward train -m lr=1e-3,3e-4 launcher=slurm a sweep, on a cluster
  onward train -m 'lr=tag(log,interval(1e-4,1e-1))' search.trials=27 search.rungs=[11%,33%]

groups: model data task optimizer scheduler launcher hooks experiment
Hydra's flags work: --cfg job shows every setting; see --hydra-help."""

_PIPELINE = """\
examples:
  onward pipeline study launcher.dry_run=true       check it, and list its stages and cost
  onward pipeline study launcher=slurm              returns at once
  onward pipeline study run.dir=out tune:lr=1e-5    in a folder that has it, only what changes runs again"""

CANNOT_COMPARE = 125  # the exit code of any error of `onward diff`, on which `git bisect run` skips a commit
_COMPOSING = ("train", "drill", "doctor")  # the commands that take Hydra's flags
_SPLITS = "train, val, test, or one named set such as test/hard"


class _Parser(ArgumentParser):
    """Owns one command's flags, and refuses a wrong one in a single line."""

    def error(self, message: str) -> NoReturn:
        code = CANNOT_COMPARE if self.prog == "onward diff" else 2
        self.exit(code, f"Error: {message}. See `{self.prog} --help`.\n")


def _parsers() -> tuple[ArgumentParser, dict[str, ArgumentParser]]:
    top = _Parser(prog="onward", description="Train PyTorch models so that no interruption leaves a trace.")
    commands = top.add_subparsers(title="commands", metavar="COMMAND")

    def command(name: str, help: str, *positionals: str, epilog: str | None = None) -> ArgumentParser:
        parser = commands.add_parser(
            name,
            help=help,
            description=help[0].upper() + help[1:] + ".",
            epilog=epilog,
            formatter_class=RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        parser.set_defaults(command=name)
        for word in positionals:
            if word == "overrides":
                parser.add_argument(word, nargs="*", metavar="key=value", help="settings to change")
            elif word == "checkpoint":
                parser.add_argument("--checkpoint", metavar="C", help="latest (the default), best or a step")
            elif word == "code":
                parser.add_argument(
                    "--code",
                    choices=("frozen", "current"),
                    default="frozen",
                    help="the code that trained it (frozen), or today's",
                )
            elif word == "run":
                parser.add_argument(word, metavar="RUN", help="a run directory")
            elif word == "trained":
                parser.add_argument("run", metavar="RUN", help="a run, a sweep, or a checkpoint's folder")
                parser.add_argument(
                    "--checkpoint", metavar="C", help="best, latest or a step (the run's result)"
                )
            elif word == "path":
                parser.add_argument(word, metavar="PATH", help="a run, a sweep or a folder of them")
            else:
                parser.add_argument("path", nargs="?", metavar="PATH", help="default: ONWARD_RUNS, else runs")
        return parser

    train = command("train", "start a run or a sweep", "overrides", epilog=_TRAIN)
    train.add_argument("-m", "--multirun", action="store_true", help="sweep over comma-separated values")
    pipeline = command("pipeline", "start a study whose stages wait for each other", epilog=_PIPELINE)
    pipeline.add_argument("name", metavar="NAME", help="conf/pipeline/NAME.yaml lists the stages")
    pipeline.add_argument(
        "overrides",
        nargs="*",
        metavar="[STAGE:]key=value",
        help="settings of one stage, or of all that have them",
    )
    resume = command(
        "resume", "carry on a run, or complete or grow a sweep", "path", "overrides", "checkpoint"
    )
    resume.add_argument("--fork", metavar="DIR", help="branch into DIR, and leave the original alone")
    status = command("status", "list every run below PATH", "path?")
    status.add_argument("--json", action="store_true", help="print JSON")
    status.add_argument("--csv", action="store_true", help="print a table for a spreadsheet")
    status.add_argument("--groups", action="store_true", help="a row for each setting, over its repeats")
    status.add_argument("--stages", action="store_true", help="a row for each stage of a pipeline")
    table = command("table", "print the mean, deviation and count of each setting's results", "path")
    table.add_argument("--metrics", metavar="a,b", help="default: the test scores and eval.metric")
    table.add_argument("--by", metavar="k,l", help="a row for each value of these keys, pooling the others")
    table.add_argument(
        "--format",
        choices=("text", "markdown", "latex", "csv", "json"),
        default="text",
        help="text (the default), markdown, latex, csv or json",
    )
    command("stop", "save and stop; resume later", "path")
    command("logs", "print the log of a run, a sweep, a stage or a pipeline", "run").add_argument(
        "-f", "--follow", action="store_true", help="keep printing until the run ends"
    )
    sync = command("sync", "bring MLflow, or another tracker, up to date from run directories", "path?")
    sync.add_argument("--to", metavar="NAME", help="fill tensorboard, wandb or a _target_, and not MLflow")
    sync.add_argument("-f", "--follow", action="store_true", help="keep syncing while the runs train")
    sync.add_argument("--uri", help="fill this store instead of each run's own")
    command("ui", "sync, then serve the MLflow UI on loopback", "path?").add_argument(
        "--port", type=int, help="default: 5000, or any free one if that is taken"
    )
    evaluate = command("eval", "evaluate a checkpoint", "trained", "overrides", "code")
    evaluate.add_argument("--split", default="val", metavar="S", help=f"{_SPLITS} (val)")
    evaluate.add_argument("--json", action="store_true", help="print JSON")
    evaluate.add_argument("--out", help=SUPPRESS)  # where a pipeline keeps a stage's scores
    predict = command("predict", "write a row of predictions for each sample", "trained", "code")
    predict.add_argument("out", metavar="OUT", help="a file that ends in .jsonl or .parquet")
    predict.add_argument("overrides", nargs="*", metavar="key=value", help="settings to change")
    predict.add_argument("--split", metavar="S", help=f"{_SPLITS} (test if there is one, else val)")
    export = command("export", "write a Hugging Face folder, or one file of weights", "trained")
    export.add_argument("out", metavar="OUT", help="a new folder, or a file that ends in .safetensors")
    export.add_argument("--adapter", action="store_true", help="peft's folder, with the adapter not merged")
    export.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16", "float64"),
        help="round the weights to this (by default, nothing is rounded)",
    )
    sample = command("sample", "generate text from a language-model run", "trained", "code")
    sample.add_argument("--prompt", default="", metavar="TEXT", help="the text to continue, or to reply to")
    sample.add_argument(
        "--chat",
        action=BooleanOptionalAction,
        help="reply under the chat template (if trained on chats)",
    )
    sample.add_argument("--system", metavar="TEXT", help="a system turn before the prompt; implies --chat")
    sample.add_argument("--tokens", type=int, default=500, metavar="N", help="how many to generate (500)")
    sample.add_argument("--temperature", type=float, default=0.8, metavar="T", help="0 is greedy (0.8)")
    sample.add_argument("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens")
    sample.add_argument("--seed", type=int, default=0, help="another seed gives another text (0)")
    for each in (export, sample):
        each.add_argument(
            "--ema",
            action=BooleanOptionalAction,
            help="the scored weights (the default), or the trained ones",
        )
    clean = command("clean", "list or delete what finished runs hold besides their results", "path")
    clean.add_argument("--older-than", metavar="AGE", help="only runs that ended this long ago, such as 30d")
    clean.add_argument("--yes", action="store_true", help="delete it, and do not just list it")
    replay = command("replay", "do one update again, and show its samples, losses and gradients", "run")
    replay.add_argument("--step", type=int, required=True, metavar="N", help="the update, counted from 1")
    replay.add_argument("--json", action="store_true", help="print JSON")
    replay.add_argument("--pdb", action="store_true", help="open a debugger before the weights change")
    diff = command("diff", "say what differs between two runs, and from which update")
    diff.add_argument("a", metavar="A", help="a run directory")
    diff.add_argument("b", metavar="B", help="another")
    diff.add_argument("--json", action="store_true", help="print JSON")
    reproduce = command("reproduce", "train a run again from its frozen code, and compare the bits", "run")
    reproduce.add_argument("dir", metavar="DIR", help="a new folder, for the second run")
    reproduce.add_argument("overrides", nargs="*", metavar="launcher=...", help="where to train (here)")
    command("drill", "interrupt your job and check that it resumes exactly", "overrides")
    command("doctor", "check what a long run will depend on at this site", "overrides")
    return top, dict(commands.choices)


def parser_of(command: str) -> ArgumentParser:
    return _parsers()[1][command]


def parse(argv: list[str]) -> Namespace:
    top, commands = _parsers()
    if not argv or argv[0] in ("-h", "--help"):
        top.print_help()
        top.exit(0 if argv else 2)
    name, *rest = argv
    for flag in ("-sc", "--shell-completion"):
        if flag in argv and name in (flag, *_COMPOSING):
            return Namespace(command="complete", argv=argv[argv.index(flag) + 1 :])
    if name not in commands:
        top.exit(2, f"Error: {name} is not a command. {suggest(name, commands)}\n")
    if name in _COMPOSING and not {"-h", "--help"} & set(rest):
        return Namespace(command=name, argv=rest)  # Hydra's parser reads these
    return commands[name].parse_intermixed_args(rest)


def complete(arguments: Namespace) -> int:
    """Hydra's shell code knows nothing of commands, so it asks `onward -sc query=SHELL`."""
    action, _, shell = " ".join(arguments.argv).partition("=")
    if action not in ("install", "uninstall", "query") or shell not in ("bash", "zsh", "fish"):
        raise InputError("-sc takes install=SHELL or uninstall=SHELL, where SHELL is bash, zsh or fish.")
    if action != "query":
        _ask_hydra(arguments.argv[0], [])
        return 0
    line = os.environ.get("COMP_LINE", "")
    line = line[: int(os.environ.get("COMP_POINT") or len(line))]
    *before, word = (line.split()[1:] + ([""] if line[-1:].isspace() else [])) or [""]
    commands = {name: re.findall(r"--[\w-]+", each.format_help()) for name, each in _parsers()[1].items()}
    if not before or word.startswith("-"):
        choices = commands.get(before[0], []) if before else commands
        print("\n".join(choice for choice in choices if choice.startswith(word)))
    elif before[0] in _COMPOSING or (before[0] in ("resume", "eval") and len(before) > 1):
        with suppress(InputError):  # a mistake earlier in the line is told of when the command runs
            _ask_hydra(arguments.argv[0], before[1:] if before[0] in _COMPOSING else [], word)
    return 0  # the shell offers files where nothing else is


def _ask_hydra(request: str, before: list[str], word: str = "") -> None:
    from onward.cli import training  # commands and flags are completed without the wait for Hydra

    training.complete(request, before, word)
