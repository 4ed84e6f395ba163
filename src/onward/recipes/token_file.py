"""`data=tokens`: a flat file of token ids, mapped into memory, so it may be of any size."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onward import Data, InputError
from onward.recipes.checks import Count, checked, unreadable
from onward.recipes.files import Found
from onward.recipes.text_files import unpacked_name
from onward.recipes.windows import collate, digest, split, test_windows

READ_WHOLE = 1 << 26  # Up to this many tokens are all hashed and checked at the start. Of more, a sample is.
TYPES = {"uint16": "<u2", "uint32": "<u4"}


class TokenFile:
    """A span of a file's ids, indexed like an array. A loader process gets its path, not its contents."""

    def __init__(self, path: Path, dtype: str, span: range, vocab_size: int | None) -> None:
        self.path = path
        self.dtype = dtype
        self.span = span
        self.vocab_size = vocab_size
        try:
            self._ids = np.asarray(np.memmap(path, TYPES[dtype], "r"))[span.start : span.stop]
        except OSError as error:
            raise unreadable(error) from None

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenFile, (self.path, self.dtype, self.span, self.vocab_size)

    def __len__(self) -> int:
        return len(self.span)

    def __getitem__(self, places: slice | NDArray[np.int64]) -> Any:
        if isinstance(places, slice):
            return TokenFile(self.path, self.dtype, self.span[places], self.vocab_size)
        return self._checked(self._ids[places])

    def sample(self) -> NDArray[Any]:
        if len(self) <= READ_WHOLE:
            return self._checked(self._ids)
        starts = np.linspace(0, len(self) - 2048, 256, dtype=np.int64)
        return self._checked(self._ids[(starts[:, None] + np.arange(2048)).ravel()])

    @cached_property
    def fingerprint(self) -> str:
        return digest(np.array([len(self)], np.int64), self.sample())

    def _checked(self, ids: NDArray[Any]) -> NDArray[Any]:
        if self.vocab_size is not None and ids.max() >= self.vocab_size:
            raise InputError(
                f"{self.path} has the id {ids.max()}, which is beyond data.vocab_size={self.vocab_size}. "
                f"Raise that, or check data.dtype={self.dtype}."
            )
        return ids


def open_tokens(key: str, path: object, dtype: str, vocab_size: int | None) -> tuple[TokenFile, int]:
    """The file, and the size of its vocabulary."""
    files = [file for file in Found(key, path, (".bin",)).files if file == unpacked_name(file)]
    if len(files) != 1:
        matched = "several files" if files else "no uncompressed file"
        raise InputError(f"{key}={path} matches {matched}. Name one; data.val_path takes a second.")
    file = files[0]
    count, rest = divmod(size := file.stat().st_size, np.dtype(dtype).itemsize)
    if rest or not count:
        raise InputError(
            f"{file} has {size} bytes, so it is no list of {dtype} ids. Check it, and data.dtype."
        )
    if vocab_size is None and count > READ_WHOLE:
        raise InputError(f"{file} is too large to search for its highest id. Set data.vocab_size.")
    ids = TokenFile(file, dtype, range(count), vocab_size)
    sample = ids.sample()
    if sample[:3].tobytes().startswith(b"\x93NUMPY"):
        raise InputError(
            f"{file} is a .npy file, which has a header. Write the bare ids with array.tofile()."
        )
    # The wrong width splits each id into itself and a small high half, or joins two ids into a huge one.
    low = sample[: 1 << 16 : 2]
    high = sample[1 : 1 << 16 : 2]
    if dtype == "uint16" and len(high) > 64 and high.max() < 16 < len(np.unique(low)):
        raise InputError(f"{file} looks like uint32 ids, not uint16. Set data.dtype=uint32.")
    if vocab_size is None and sample.max() >= 1 << 21:
        raise InputError(
            f"{file} has ids up to {sample.max()}. Set data.dtype=uint16, or else data.vocab_size."
        )
    return ids, vocab_size or int(sample.max()) + 1


@checked("data")
def token_file(
    path: str | None = None,
    dtype: str = "uint16",
    vocab_size: Count | None = None,
    context: int = 256,
    stride: int | None = None,
    val_fraction: float = 0.01,
    val_path: str | None = None,
    test_path: str | None = None,
) -> Data:
    if dtype not in tuple(TYPES):
        raise InputError(f"data.dtype={dtype} is not a type of token file. Write uint16 or uint32.")
    ids, size = open_tokens("data.path", path, dtype, vocab_size)
    held_out = None
    if val_path is not None:
        held_out, val_size = open_tokens("data.val_path", val_path, dtype, vocab_size)
        size = max(size, val_size)
    train, val = split(f"data.path={path}", ids, held_out, val_fraction, context, stride)
    test = None
    if test_path is not None:
        test = test_windows(open_tokens("data.test_path", test_path, dtype, size)[0], train.context)
    return Data(train, val, test=test, collate=collate, info={"vocab_size": size, "context": train.context})
