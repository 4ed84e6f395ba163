"""Every use of Hydra's private modules and methods, so that a new Hydra can break only this file."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.hydra import Hydra
from hydra._internal.utils import get_args_parser
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigLoadError, ConfigResult
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.types import RunMode
from hydra.version import setbase
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from onward.config import fields, resolvers, yaml_files
from onward.config.schema import Settings
from onward.errors import InputError, abridge, suggest


def flag_parser() -> ArgumentParser:
    return get_args_parser()


class _Folder(FileConfigSource):
    """A folder of configs. Hydra's own reader misses a header behind a byte order mark, and reads 12:00 as 720."""

    # The files that Hydra has read for the config that it is composing, by name.
    loaded: ClassVar[dict[str, dict[str, Any]]] = {}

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
        if name.startswith("experiment/"):
            header["package"] = header["package"] or "_global_"
        if name.startswith("hooks/") and not (header["package"] or "").startswith("hooks."):
            raise InputError(
                f"{path} would mix with other hooks. Start it with the line `# @package hooks.{path.stem}`."
            )
        self.loaded[name] = yaml_files.parse(text, path)
        try:
            config = OmegaConf.create(self.loaded[name])
        except OmegaConfBaseException as error:
            cause = str(error).splitlines()[0]
            raise InputError(f"{path}: {error.full_key} is not valid ({cause}). Correct it.") from None
        return ConfigResult(config=config, path=self.full_path(), provider=self.provider, header=header)


@cache
def _register() -> None:
    Plugins.instance().register(_Folder)
    node = {**fields.defaults(Settings), "optimizer": {}, "scheduler": {}, "hooks": {}}
    ConfigStore.instance().store("onward_settings", node, package="_global_", provider="onward")


class Base(NamedTuple):
    """What Hydra has composed from a choice of files."""

    whole: DictConfig  # with Hydra's own section
    job: dict[str, Any]  # the rest, unresolved
    files: dict[str, dict[str, Any]]  # those that it came from, by name


class HydraAdapter:
    """Owns a loader of Hydra's, which searches `folders` for the config named `primary`."""

    def __init__(self, folders: list[Path], primary: str = "") -> None:
        _register()
        search = ConfigSearchPathImpl()
        search.append("hydra", "pkg://hydra.conf")
        for folder in folders:
            search.append("onward", f"onward://{folder}")
        for plugin in Plugins.instance().discover(SearchPathPlugin):
            plugin().manipulate_search_path(search)  # type: ignore[attr-defined]
        search.append("schema", "structured://")
        self.loader = ConfigLoaderImpl(search)
        self.primary = primary

    def install(self) -> None:
        """Become the process's Hydra, as sweepers and flags need. A script may have its own, which is left alone."""
        setbase("1.3")
        self._hydra = Hydra(task_name="onward", config_loader=self.loader)
        GlobalHydra.instance().clear()
        GlobalHydra.instance().initialize(self._hydra)
        resolvers.register()
        OmegaConf.register_new_resolver("now", resolvers.now, replace=True)  # Hydra has put its own back

    def compose(self, choices: Sequence[str]) -> Base:
        _Folder.loaded.clear()
        try:
            whole = self.loader.load_configuration(self.primary or None, list(choices), RunMode.RUN)
        except MissingConfigException as error:
            raise InputError(self._describe_missing(str(error.missing_cfg_file))) from None
        except RecursionError:
            names = abridge(name for name, tree in _Folder.loaded.items() if "defaults" in tree)
            raise InputError(f"Some of {names} have each other as defaults. Remove one.") from None
        except InputError:
            raise
        except (HydraException, ValueError) as error:
            message = str(error).strip().splitlines() + str(error.__cause__ or "").splitlines()[:1]
            raise InputError(f"The config cannot be composed: {' '.join(message[:3])}") from None
        job = {
            str(key): OmegaConf.to_container(node) if OmegaConf.is_config(node) else node
            for key, node in whole.items_ex(resolve=False)
            if key != "hydra"
        }
        return Base(whole, job, dict(_Folder.loaded))

    def _describe_missing(self, name: str) -> str:
        group, _, option = name.rpartition("/")
        if not group:
            return f"There is no config {option}. Check --config-name, or put it in conf/."
        if group.startswith("experiment/"):
            line = f"- override /{group.partition('/')[2]}: {option}"
            return f"An experiment chooses a group with `{line}`. Write its defaults that way."
        cure = suggest(option, self.loader.get_group_options(group))
        return f"There is no {group}={option} (conf/{group}/{option}.yaml). {cure}"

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
