"""Datasets on the Hugging Face Hub, as files in its cache: `hf://owner/name[@revision][/subset, folder or glob]`."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from onward import InputError
from onward.errors import abridge
from onward.recipes.checks import hf_extra
from onward.recipes.paths import find_files

NAME = re.compile(r"hf://(?:datasets/)?([^/@]+(?:/[^/@]+)?)(?:@(refs/\w+/\w+|[^/]+))?(?:/(.*))?")


class HubDataset:
    """Owns one name. Only the files that are asked for are downloaded, and without a network the cache serves."""

    def __init__(self, key: str, path: str) -> None:
        if not (named := NAME.fullmatch(path)):
            raise InputError(f"{key}={path} names no dataset. Write hf://owner/name.")
        self._key = key
        self._path = path
        self._repository, self._revision, self._inside = named.groups("")

    def declared_splits(self) -> dict[str, Callable[[], list[Path]]]:
        """Those that the dataset's card lists, each with what fetches its files."""
        card = self._download(["README.md"]) / "README.md"
        try:
            data = hf_extra("huggingface_hub").metadata_load(card) if card.is_file() else None
            subsets = {each["config_name"]: each for each in (data or {}).get("configs") or []}
        except (ValueError, KeyError, TypeError, yaml.YAMLError):
            raise InputError(
                f"The card of {self._path} cannot be read. Download its files, and name those."
            ) from None
        defaults = [name for name, each in subsets.items() if each.get("default") or name == "default"]
        if not self._inside and not defaults and len(subsets) > 1:
            raise InputError(
                f"{self._key}={self._path} has the subsets {abridge(subsets, 8)}. "
                f"Name one, as in {self._path}/{next(iter(subsets))}."
            )
        name = self._inside or next(iter(defaults or subsets), "")
        subset = subsets.get(name, {})
        if not (listed := _listed(subset.get("data_files"))):
            self._inside = subset.get("data_dir", "" if subset else self._inside)
            return {}
        splits: list[Any] = listed if isinstance(listed[0], dict) else [{"split": "train", "path": listed}]
        folder = Path(subset.get("data_dir", ""))
        return {
            each["split"]: partial(self._files, [(folder / one).as_posix() for one in _listed(each["path"])])
            for each in splits
        }

    def download(self) -> Path:
        """The folder, file or glob that is named."""
        inside = self._inside.strip("/")
        return self._download([inside.replace("**/", "*"), f"{inside}/*"] if inside else None) / inside

    def _files(self, patterns: list[str]) -> list[Path]:
        folder = self._download([pattern.replace("**/", "*") for pattern in patterns])
        return list(
            dict.fromkeys(file for each in patterns for file in find_files(self._key, folder / each, ()))
        )

    def _download(self, patterns: list[str] | None) -> Path:
        fetch = hf_extra("huggingface_hub").snapshot_download
        try:
            return Path(
                fetch(
                    self._repository,
                    repo_type="dataset",
                    revision=self._revision or None,
                    allow_patterns=patterns,
                )
            )
        except (OSError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            raise InputError(
                f"{self._key}={self._path} cannot be fetched: {reason}. "
                "Check the name and the network. A private dataset needs `hf auth login`."
            ) from None


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []
