"""Where config files are found, and the rules that each must meet."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from onward.config import options, yaml_files
from onward.errors import InputError

PRIMARY = "onward"
GROUPS = ("model", "data", "task", "optimizer", "scheduler", "launcher", "hooks", "experiment")
TARGET_GROUPS = GROUPS[:5]

# The files that Hydra has read since this was last cleared, by name.
loaded: dict[str, dict[str, Any]] = {}


def search_path(folders: Sequence[str]) -> list[Path]:
    """`folders`, then ./conf, then the configs that Onward ships."""
    if missing := [folder for folder in folders if not Path(folder).expanduser().is_dir()]:
        raise InputError(f"The config folder {missing[0]} does not exist. Check the path.")
    paths = [Path(each).expanduser().resolve() for each in [*folders, "conf", str(options.PACKAGED)]]
    return [path for path in dict.fromkeys(paths) if path.is_dir()]


def package_of(name: str, path: Path, declared: str | None) -> str | None:
    """Where a file's keys go, given what its `# @package` line has declared."""
    if name.startswith("hooks/") and not (declared or "").startswith("hooks."):
        raise InputError(
            f"{path} would mix with other hooks. Start it with the line `# @package hooks.{path.stem}`."
        )
    return declared or ("_global_" if name.startswith("experiment/") else None)


def parse(name: str, path: Path, text: str) -> DictConfig:
    loaded[name] = yaml_files.parse(text, path)
    try:
        return OmegaConf.create(loaded[name])
    except OmegaConfBaseException as error:
        raise InputError(
            f"{path}: {error.full_key} is not valid ({str(error).splitlines()[0]}). Correct it."
        ) from None
