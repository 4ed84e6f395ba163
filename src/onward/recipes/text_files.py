"""Reads text, JSON Lines, Parquet and Arrow a piece at a time, and gives the same text however an editor saved it."""

import bz2
import gzip
import json
import lzma
import re
import shutil
import tempfile
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import BufferedReader, FileIO, TextIOWrapper
from pathlib import Path
from typing import Any, TextIO

from charset_normalizer.utils import identify_sig_or_bom

from onward import InputError
from onward.errors import abridge
from onward.recipes.paths import find_files, unreadable

PIECE = 1 << 18  # characters read at a time
DECODER = json.JSONDecoder(strict=False)  # lets a raw tab stand in a string
JSON_LINES = (".jsonl", ".ndjson", ".json")
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst", ".zstd")
PACKED = (".parquet", *(kind + ending for kind in (".txt", *JSON_LINES) for ending in (".gz", ".bz2", ".xz")))
BREAKS = {"paragraph": r"\n[ \t]*\n", "line": r"\n", "file": r"\A(?!)"}  # the last matches nowhere

Record = tuple[dict[str, Any], str]  # and its place, as in "Line 3 of a.jsonl"


def check_document(key: str, unit: object) -> None:
    if unit not in tuple(BREAKS):
        raise InputError(f"{key}={unit} is unknown. Write paragraph, line or file.")


def _open_zstd(raw: Any) -> Any:
    import pyarrow  # type: ignore[import-untyped]

    return BufferedReader(pyarrow.CompressedInputStream(raw, "zstd"), 1 << 16)


# By a file's first bytes: browsers unpack a download and keep its name.
UNPACKERS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _open_zstd,  # pzstd begins with a frame to skip
}
OTHER_ARCHIVES = rb"(?s)PK\x03\x04|\x28\xb5\x2f\xfd|7z\xbc\xaf|.{257}ustar(\x00|  \x00)"


class TextFiles:
    """The files that the setting `key` names, or else `files`. `encoding` is for those without a byte-order mark.

    `section` is where the config has `encoding` and `field`.
    """

    def __init__(
        self,
        key: str,
        path: object,
        encoding: str | None,
        field: str,
        files: list[Path] | None = None,
        section: str = "data",
    ) -> None:
        try:
            "a".encode("utf-8" if encoding is None else str(encoding))
        except LookupError:
            raise InputError(
                f"{section}.encoding={encoding} is not a text encoding. Write one such as cp1252 or utf-16-le."
            ) from None
        self.name = f"{key}={path}"
        self.encoding = encoding
        self.field = str(field)
        self._field_cure = f"{section}.field to the one that holds the text."
        self._section = section
        self.files = files or find_files(key, path, (".txt", ".jsonl", ".ndjson"), PACKED)

    def text(self) -> Iterator[str]:
        """All the files end to end, in pieces. A record is followed by a newline."""
        for file in self.files:
            if has_records(file):
                yield from _join_into_pieces(record + "\n" for record in self._texts(file))
            else:
                yield from self._pieces(file)

    def documents(self) -> Iterator[str]:
        """Each record of JSON Lines or Parquet, and each paragraph of plain text."""
        for file in self.files:
            yield from self.documents_in(file)

    def documents_in(self, file: Path, unit: str = "paragraph") -> Iterator[str]:
        """`unit` says what a document of plain text is: a key of `BREAKS`."""
        if has_records(file):
            return filter(str.strip, self._texts(file))
        return filter(None, map(str.strip, _split(self._pieces(file), BREAKS[unit])))

    def records_in(self, file: Path, column: str | None = None) -> Iterator[Record]:
        """Each row of a table, whole or with `column` alone, or else each line as a JSON object."""
        if _is_table(file):
            yield from self._rows(file, column)
            return
        name = str(file)
        with self._open(file) as stream:
            for index, line in enumerate(stream, 1):
                _refuse_nul(line, file, stream, self._section)
                if line := line.strip().strip("\ufeff\x1a"):
                    place = f"Line {index} of {name}"
                    yield _parse(line, place), place

    @contextmanager
    def _open(self, file: Path) -> Iterator[TextIO]:
        try:
            with _unpacked(file) as raw:
                named, mark = identify_sig_or_bom(raw.peek(4))
                marked = not mark.isascii()  # UTF-7's mark is also ordinary text.
                encoding = str(named if marked else self.encoding or "utf-8")
                yield TextIOWrapper(raw, encoding)
        except UnicodeError:
            if marked:
                raise InputError(
                    f"{file} is marked as {encoding}, but is cut short or damaged. Save it again as UTF-8."
                ) from None
            raise InputError(
                f"{file} is not {encoding} text. If it is text, name its encoding, "
                f"as in {self._section}.encoding=cp1252, or save it as UTF-8."
            ) from None

    def _pieces(self, file: Path) -> Iterator[str]:
        with self._open(file) as stream:
            held = ""
            while piece := stream.read(PIECE):
                _refuse_nul(piece, file, stream, self._section)
                piece = held + piece
                # The last letter waits for the next piece, which may begin with its accent.
                cut = len(piece) - 1
                while cut and _joins_previous(piece[cut]):
                    cut -= 1
                held = piece[cut:]
                yield _clean(piece[:cut])
            yield _clean(held.removesuffix("\x1a"))  # DOS tools end a file with Ctrl-Z.

    def _texts(self, file: Path) -> Iterator[str]:
        for record, place in self.records_in(file, self.field):
            if self.field not in record:
                raise InputError(
                    f"{place} has no field {self.field!r}, only {abridge(map(repr, record)) or 'none'}. "
                    f"Set {self._field_cure}"
                )
            yield self._text(record[self.field], place)

    def _rows(self, file: Path, column: str | None) -> Iterator[Record]:
        import pyarrow

        name = str(file)
        kind = "Arrow" if _suffix(file) == ".arrow" else "Parquet"
        try:
            with (_arrow if kind == "Arrow" else _parquet)(file, column) as (columns, batches):
                if column is not None and column not in columns:
                    raise InputError(
                        f"{file} has no column {column!r}, only {abridge(map(repr, columns)) or 'none'}. "
                        f"Set {self._field_cure}"
                    )
                rows = (row for batch in batches for row in _records(batch, nested=column is None))
                for index, row in enumerate(rows, 1):
                    yield row, f"Row {index} of {name}"
        except (OSError, UnicodeError, pyarrow.ArrowException) as error:
            reason = str(error).partition("\n")[0].rstrip(".")
            raise InputError(
                f"Cannot read {file} as {kind} ({reason}). Download or write it again."
            ) from None

    def _text(self, text: object, place: str) -> str:
        if isinstance(text, list) and text and isinstance(text[0], dict):
            raise InputError(
                f"{place} has a conversation in {self.field!r}, not a string. Use data=chat, or write each as "
                f"apply_chat_template(messages, tokenize=False) does, and set {self._section}.field to that."
            )
        if not isinstance(text, str):
            shown = json.dumps(text) if isinstance(text, int | float | None) else f"a {type(text).__name__}"
            raise InputError(
                f"{place} has {shown} in {self.field!r}, not a string. Mend it, or set {self._field_cure}"
            )
        if not text.isascii() and re.search("[\ud800-\udfff]", text):
            raise InputError(f"{place} has half of a \\u surrogate pair. Mend or remove the line.")
        return _clean(text.replace("\r\n", "\n").replace("\r", "\n"))


def _parse(line: str, place: str) -> dict[str, Any]:
    try:
        record = DECODER.decode(line)
    except (ValueError, RecursionError) as error:
        if line.startswith("["):
            raise InputError(
                f"{place} begins a JSON array. Write one object on each line, as jq -c '.[]' does."
            ) from None
        reason = getattr(error, "msg", "too large").removesuffix(" at")
        raise InputError(f"{place} is not JSON ({reason}). Write one whole object on each line.") from None
    if not isinstance(record, dict):
        raise InputError(f'{place} is not an object. Write one on each line, as in {{"text": "..."}}.')
    return record


def _records(batch: Any, nested: bool) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = batch.to_pylist()
    kinds = {field.name: field.type for field in batch.schema}
    if nested:
        return [{name: _as_written(value, kinds[name]) for name, value in row.items()} for row in rows]
    return rows


def _as_written(value: Any, kind: Any) -> Any:
    """Undo what a table does to objects whose keys differ: it fills them up with nulls, or holds them as JSON."""
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        with suppress(ValueError):
            return DECODER.decode(value)
    if isinstance(value, dict) and isinstance(kind, Iterable):  # a struct
        present = (field for field in kind if value[field.name] is not None)
        return {field.name: _as_written(value[field.name], field.type) for field in present}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_written(each, kind.value_type) for each in value]
    return value


def unpacked_name(file: Path) -> Path:
    return file.with_suffix("") if file.suffix.lower() in COMPRESSIONS else file


def _suffix(file: Path) -> str:
    return unpacked_name(file).suffix.lower()


def has_records(file: Path) -> bool:
    return _suffix(file) in JSON_LINES or _is_table(file)


def _is_table(file: Path) -> bool:
    with _unpacked(file) as raw:
        return _suffix(file) in (".parquet", ".arrow") or raw.peek(5).startswith(b"PAR1\x15")


@contextmanager
def _seekable(file: Path) -> Iterator[Any]:
    """A table keeps its index at its end, so one that was compressed as a whole is unpacked to disk."""
    with ExitStack() as stack:
        with _unpacked(file) as content:
            if isinstance(getattr(content, "raw", None), FileIO):
                source: Any = stack.enter_context(file.open("rb"))
            else:
                source = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(content, source)
                source.seek(0)
        yield source


@contextmanager
def _parquet(file: Path, column: str | None) -> Iterator[tuple[list[str], Iterator[Any]]]:
    """The columns' names, and batches of rows."""
    from pyarrow import parquet

    with (
        _seekable(file) as source,
        parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False) as table,
    ):
        columns = None if column is None else [column]
        yield table.schema_arrow.names, table.iter_batches(256, columns=columns, use_threads=False)


@contextmanager
def _arrow(file: Path, column: str | None) -> Iterator[tuple[list[str], Iterator[Any]]]:
    """The same for Arrow's stream format, which `datasets` saves."""
    from pyarrow import ipc

    with _seekable(file) as source, ipc.open_stream(source) as table:
        yield table.schema.names, (batch if column is None else batch.select([column]) for batch in table)


@contextmanager
def _unpacked(file: Path) -> Iterator[Any]:
    """The file's bytes, decompressed as they are read."""
    try:
        with file.open("rb") as raw:
            start = raw.peek(16)
            unpack = next((each for magic, each in UNPACKERS.items() if re.match(magic, start)), None)
            with unpack(raw) if unpack else raw as content:
                if re.match(OTHER_ARCHIVES, content.peek(512)):
                    raise InputError(
                        f"{file} is an archive of a kind that Onward does not read. Unpack it first."
                    )
                yield content
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if isinstance(error, OSError) and error.errno:
            raise unreadable(error) from None
        raise InputError(f"{file} is compressed, but is cut short or damaged. Download it again.") from None


def _refuse_nul(text: str, file: Path, stream: TextIO, section: str) -> None:
    # Unmarked UTF-16 and many binary files are valid UTF-8, but real text has no NUL.
    if "\0" in text:
        raise InputError(
            f"{file} has NUL bytes, so it is not {stream.encoding} text. If it is UTF-16, "
            f"set {section}.encoding=utf-16-le; otherwise unpack or clean it."
        )


def _joins_previous(character: str) -> bool:
    return unicodedata.category(character).startswith("M") or "\u1160" <= character <= "\u11ff"  # Hangul


def _clean(text: str) -> str:
    # Joining marked files with `cat` leaves their marks in the middle.
    return unicodedata.normalize("NFC", text.replace("\ufeff", ""))


def _join_into_pieces(texts: Iterator[str]) -> Iterator[str]:
    """Short texts joined into pieces, since each piece has a fixed cost for the reader."""
    waiting = []
    size = 0
    for text in texts:
        waiting.append(text)
        if (size := size + len(text)) >= PIECE:
            yield "".join(waiting)
            waiting = []
            size = 0
    yield "".join(waiting)


def _split(pieces: Iterator[str], at: str) -> Iterator[str]:
    rest = ""
    for piece in pieces:
        *whole, rest = re.split(at, rest + piece)
        yield from whole
        if len(rest) > PIECE:
            # A file with no blank lines would otherwise be tokenized whole, at a hundred times its size.
            cut = max(rest.rfind("\n"), 0) or max(rest.rfind(" "), 0) or len(rest)
            yield rest[:cut]
            rest = rest[cut:]
    yield rest
