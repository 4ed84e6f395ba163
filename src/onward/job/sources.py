"""Where Hydra finds configs, and how they are read."""

import os
from functools import cache
from pathlib import Path
from typing import Any

from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.hydra import Hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigLoadError, ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.version import setbase
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from onward.errors import InputError
from onward.settings import fields, options, resolvers, yaml_files
from onward.settings.schema import Settings

PRIMARY = "onward"
GROUPS = ("model", "data", "task", "optimizer", "scheduler", "launcher", "hooks", "experiment")
TARGET_GROUPS = GROUPS[:5]

# The files that Hydra has read since this was last cleared, by name.
loaded: dict[str, dict[str, Any]] = {}


class _Folder(FileConfigSource):
    """Hydra's own reader misses a header behind a byte order mark, and reads 12:00 as 720."""

    @staticmethod
    def scheme() -> str:
        return "onward"

    def load_config(self, config_path: str) -> ConfigResult:
        name = self._normalize_file_name(config_path)
        path = Path(self.path, name)
        if not path.is_file():
            raise ConfigLoadError(f"Config not found : {path}")
        text = yaml_files.read_text(path)
        header = ConfigSource._get_header_dict(text)
        if name.startswith("hooks/") and not (header["package"] or "").startswith("hooks."):
            raise InputError(
                f"{path} would mix with other hooks. Start it with the line `# @package hooks.{path.stem}`."
            )
        if name.startswith("experiment/"):
            header["package"] = header["package"] or "_global_"
        loaded[name] = yaml_files.parse(text, path)
        try:
            config = OmegaConf.create(loaded[name])
        except OmegaConfBaseException as error:
            raise InputError(
                f"{path}: {error.full_key} is not valid ({str(error).splitlines()[0]}). Correct it."
            ) from None
        return ConfigResult(config=config, path=self.full_path(), provider=self.provider, header=header)


@cache
def _register() -> None:
    setbase("1.3")
    resolvers.register()
    Plugins.instance().register(_Folder)
    node = {**fields.defaults(Settings), "optimizer": {}, "scheduler": {}, "hooks": {}}
    ConfigStore.instance().store("onward_settings", node, package="_global_", provider="onward")


def start_hydra(folders: list[str]) -> Hydra:
    """Hydra, searching `folders`, then ./conf, then the configs that Onward ships."""
    _register()
    if missing := [folder for folder in folders if not os.path.isdir(os.path.expanduser(folder))]:
        raise InputError(f"The config folder {missing[0]} does not exist. Check the path.")
    search = ConfigSearchPathImpl()
    search.append("hydra", "pkg://hydra.conf")
    for folder in dict.fromkeys(
        Path(each).expanduser().resolve() for each in [*folders, "conf", str(options.PACKAGED)]
    ):
        if folder.is_dir():
            search.append("onward", f"onward://{folder}")
    for plugin in Plugins.instance().discover(SearchPathPlugin):
        plugin().manipulate_search_path(search)  # type: ignore[attr-defined]
    search.append("schema", "structured://")
    GlobalHydra.instance().clear()
    return Hydra.create_main_hydra2(task_name="onward", config_search_path=search)
