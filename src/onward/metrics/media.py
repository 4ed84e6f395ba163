"""Text, images and figures that a hook logs, as files under `media/`."""

import re
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import torch

from onward.errors import InputError
from onward.run import files


def is_media(value: Any) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.ndim in (2, 3) and max(value.shape) > 1
    return isinstance(value, str) or hasattr(value, "getbands") or _figure(value) is not None


def _figure(value: Any) -> Any:
    """A matplotlib figure, also from its axes, which seaborn and pandas return."""
    return next((each for each in (value, getattr(value, "figure", None)) if hasattr(each, "savefig")), None)


def write(folder: Path, name: str, step: int, value: Any) -> None:
    parts = [
        quote(part, safe=" ") if re.match(r"\w", part) else f"_{quote(part, safe=' ')}"
        for part in name.split("/")
    ]
    path = folder.joinpath(*parts, f"step_{step:08d}.{'txt' if isinstance(value, str) else 'png'}")
    path.parent.mkdir(parents=True, exist_ok=True)
    files.replace(path, lambda draft: _save(name, value, draft), durable=False)


def _save(name: str, value: Any, path: Path) -> None:
    if isinstance(value, str):
        path.write_text(value, encoding="utf-8", errors="backslashreplace")
    elif (figure := _figure(value)) is not None:
        figure.savefig(path, format="png")
    else:
        (value if hasattr(value, "getbands") else _image(name, value)).save(path, format="PNG")


def _image(name: str, value: Any) -> Any:
    """Floats run from 0 to 1, and integers to 255. Channels may come first or last."""
    from PIL import Image

    pixels = torch.as_tensor(value).detach().cpu()
    if (
        pixels.ndim == 3
        and pixels.shape[0] in (1, 3, 4)
        and (isinstance(value, torch.Tensor) or pixels.shape[2] > 4)
    ):
        pixels = pixels.permute(1, 2, 0)
    if pixels.ndim == 3 and pixels.shape[2] not in (1, 3, 4):
        raise InputError(f"{name} has the shape {tuple(value.shape)}. Log an image with 1, 3 or 4 channels.")
    if pixels.is_floating_point() or pixels.dtype == torch.bool:
        pixels = (pixels.float().nan_to_num() * 255).round()
    pixels = pixels.squeeze(2) if pixels.ndim == 3 else pixels
    return Image.fromarray(pixels.clamp(0, 255).to(torch.uint8).numpy())
