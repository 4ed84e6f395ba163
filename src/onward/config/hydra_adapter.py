"""Every use of Hydra's private modules and methods, so that a new Hydra can break only this file."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.hydra import Hydra
from hydra._internal.utils import get_args_parser
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigLoadError, ConfigResult
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.version import setbase
from omegaconf import OmegaConf

from onward.config import fields, resolvers, search_path, yaml_files
from onward.config.schema import Settings


def flag_parser() -> ArgumentParser:
    return get_args_parser()


class _Folder(FileConfigSource):
    """A folder of configs. Hydra's own reader misses a header behind a byte order mark, and reads 12:00 as 720."""

    @staticmethod
    def scheme() -> str:
        return "onward"

    def load_config(self, config_path: str) -> ConfigResult:
        name = self._normalize_file_name(config_path)
        path = Path(self.path, name)
        if not path.is_file():
            raise ConfigLoadError(f"Config not found : {path}")
        text = yaml_files.read_text(path)
        header = self._get_header_dict(text)
        header["package"] = search_path.package_of(name, path, header["package"])
        config = search_path.parse(name, path, text)
        return ConfigResult(config=config, path=self.full_path(), provider=self.provider, header=header)


@cache
def _register() -> None:
    setbase("1.3")
    resolvers.register()
    Plugins.instance().register(_Folder)
    node = {**fields.defaults(Settings), "optimizer": {}, "scheduler": {}, "hooks": {}}
    ConfigStore.instance().store("onward_settings", node, package="_global_", provider="onward")


class HydraAdapter:
    """Owns the process's Hydra, which searches `folders` for the config named `primary`."""

    def __init__(self, folders: list[Path], primary: str) -> None:
        _register()
        search = ConfigSearchPathImpl()
        search.append("hydra", "pkg://hydra.conf")
        for folder in folders:
            search.append("onward", f"onward://{folder}")
        for plugin in Plugins.instance().discover(SearchPathPlugin):
            plugin().manipulate_search_path(search)  # type: ignore[attr-defined]
        search.append("schema", "structured://")
        GlobalHydra.instance().clear()
        self._hydra = Hydra.create_main_hydra2(task_name="onward", config_search_path=search)
        OmegaConf.register_new_resolver("now", resolvers.now, replace=True)  # Hydra has put its own back
        self.loader = self._hydra.config_loader
        self.primary = primary

    def multirun(self, train: Callable[..., Any], lines: list[str]) -> None:
        self._hydra.multirun(self.primary, train, lines)

    def show(self, flags: Namespace, lines: list[str]) -> None:
        """Print what one of Hydra's flags asks for."""
        if flags.shell_completion:
            self._hydra.shell_completion(self.primary, lines)
        elif flags.hydra_help:
            self._hydra.hydra_help(self.primary, flag_parser(), flags)
        elif flags.info:
            self._hydra.show_info(flags.info, self.primary, lines)
        else:
            self._hydra.show_cfg(self.primary, lines, flags.cfg, flags.package, flags.resolve)
