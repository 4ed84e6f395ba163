"""Reads text and records a piece at a time: plain text, JSON Lines, a JSON array, CSV, Parquet and Arrow."""

import bz2
import csv
import gzip
import json
import lzma
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from io import BufferedReader, TextIOWrapper
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple, TextIO, TypeVar

from pygments.lexers import get_all_lexers  # type: ignore[import-untyped]

from onward import InputError
from onward.errors import abridge
from onward.recipes.checks import first_line, unreadable

PIECE = 1 << 18  # characters read at a time
LONGEST = 32_000_000  # characters in a record, or bytes in a table's row
DECODER = json.JSONDecoder(strict=False)  # lets a raw tab stand in a string
PROSE = (".txt", ".md", ".markdown", ".rst")
DELIMITED = (".csv", ".tsv")
TABLES = (".parquet", ".arrow")
RECORDS = (".jsonl", ".ndjson", ".json", *DELIMITED, *TABLES)
BREAKS = {"paragraph": r"\n[ \t]*\n", "line": r"\n", "file": r"\A(?!)"}  # the last matches nowhere
BLOCKS = r"(?<=\n\n)(?=[ \t]*\S)"  # paragraphs that keep the blank lines after them
BLANK_LINES = re.compile(r"\A\s*\n")
SPACE = re.compile(r"\s*")
MARKED = ("utf-8-sig", "utf-16", "utf-32")

T = TypeVar("T")
Record = tuple[dict[str, Any], str]  # and its place, as in "Line 3 of a.jsonl"


def _open_zstd(path: Path) -> Any:
    import pyarrow  # type: ignore[import-untyped]

    return BufferedReader(pyarrow.input_stream(path, "zstd"), 1 << 16)


UNPACKERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}


class File(NamedTuple):
    """A file, and the suffixes by which it is read."""

    path: Path
    kind: str
    compression: str

    @contextmanager
    def unpacked(self) -> Iterator[Any]:
        """Its bytes, decompressed as they are read."""
        try:
            with UNPACKERS.get(self.compression, partial(open, mode="rb"))(self.path) as raw:
                yield raw
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            if isinstance(error, OSError) and error.errno:
                raise unreadable(OSError(error.errno, error.strerror, str(self.path))) from None
            raise InputError(
                f"{self.path} is cut short or damaged. Download it again, or if it is not compressed, "
                f"rename it to {unpacked_name(self.path).name}."
            ) from None


class TextFiles:
    """The `paths` that were found for `path`, which is the value of the setting `key`.

    `encoding` is for those without a byte-order mark. A record has its text in `field`. A document of plain text is
    a `unit`: by default a whole file of source code, and a paragraph of any other.
    """

    def __init__(
        self,
        key: str,
        path: object,
        paths: list[Path],
        encoding: str | None,
        field: str = "",
        unit: Any = None,
    ) -> None:
        self.name = f"{key}={path}"
        self.section = key.rpartition(".")[0]
        self.key = key
        self.path = path
        self.files = [File(each, suffix(each), each.suffix.lower()) for each in paths]
        self.encoding = encoding
        self.field = str(field)
        self.unit = unit
        if unit not in (None, *BREAKS):
            raise InputError(f"{self.section}.document={unit} is unknown. Write paragraph, line or file.")
        try:
            "a".encode("utf-8" if encoding is None else str(encoding))
        except LookupError:
            raise InputError(
                f"{self.section}.encoding={encoding} is not a text encoding. Write one such as cp1252 or utf-16-le."
            ) from None

    def empty(self, wanted: str = "text") -> InputError:
        return InputError(f"{self.name} is empty. Name a file that has {wanted} in it.")

    def text(self) -> Iterator[str]:
        """All the files end to end, in pieces. A record is followed by a newline."""
        for file in self.files:
            if file.kind in RECORDS:  # joined, since each piece has a fixed cost for its user
                lines = (text + "\n" for text in self._texts(file))
                yield from map("".join, in_batches(lines, len, PIECE))
            else:
                yield from self._pieces(file)

    def documents_in(self, file: File, *, whole: bool = False) -> Iterator[str]:
        """The text of each record, or each unit of plain text, unless it is blank.

        A long unit comes in parts. Of a file, or with `whole`, only one that is longer than a record may be.
        """
        if file.kind in RECORDS:
            return filter(str.strip, self._texts(file))
        unit = self.unit or default_unit(file.path)
        most = LONGEST if whole or unit == "file" else PIECE
        parts = filter(str.strip, _split(self._pieces(file), BREAKS.get(unit, BLOCKS), most))
        if unit in ("file", "block"):
            return parts
        return (BLANK_LINES.sub("", part).rstrip("\n") for part in parts)

    def records(self) -> Iterator[Record]:
        """A table's row has None in the columns that it does not use, and a CSV's has an empty text."""
        return chain.from_iterable(map(self.records_in, self.files))

    def records_in(self, file: File, column: str | None = None) -> Generator[Record, None, None]:
        """Each object or row, with its place. Of a table, only `column` is read, if one is given."""
        if file.kind in TABLES:
            yield from _rows(file, column)
        elif file.kind in DELIMITED:
            with self._open(file, newline="") as stream:
                yield from _delimited(stream, str(file.path), "\t" if file.kind == ".tsv" else ",;\t|")
        else:
            with self._open(file) as stream:
                for record, place in _values(stream, str(file.path)):
                    if not isinstance(record, dict):
                        raise InputError(
                            f'{place} is not an object. Write each as one, as in {{"text": "..."}}.'
                        )
                    yield record, place

    @contextmanager
    def _open(self, file: File, newline: str | None = None) -> Iterator[TextIO]:
        try:
            with file.unpacked() as raw:
                marked = json.detect_encoding(raw.peek(4)[:4])
                encoding = marked if marked in MARKED else str(self.encoding or "utf-8")
                yield TextIOWrapper(raw, encoding, newline=newline)
        except UnicodeError:
            key = f"{self.section}.encoding"
            raise InputError(
                f"{file.path} is not {encoding} text, is cut short, or has a NUL character to remove. "
                f"Unpack it if it is an archive, or else name its encoding, as in {key}=cp1252 or {key}=utf-16-le."
            ) from None

    def _pieces(self, file: File) -> Iterator[str]:
        with self._open(file) as stream:
            held = ""
            while piece := _without_nul(stream.read(PIECE)):
                # Joining marked files with `cat` leaves their marks at the start of lines.
                piece = (held + piece if held else piece.removeprefix("\ufeff")).replace("\n\ufeff", "\n")
                held = piece[-1:]
                yield piece[:-1]
            yield held

    def _texts(self, file: File) -> Iterator[str]:
        for record, place in self.records_in(file, self.field):
            text = record.get(self.field)
            if not isinstance(text, str):
                raise InputError(f"{place} has {self.fault(record)}")
            if not text.isascii() and re.search("[\ud800-\udfff]", text):
                raise InputError(f"{place} has half of a \\u surrogate pair. Mend or remove the line.")
            yield text

    def fault(self, record: dict[str, Any]) -> str:
        """What a record has in place of its text, and the cure."""
        cure = f"{self.section}.field to the one that holds the text."
        if self.field not in record:
            return f"no field {self.field!r}, only {abridge(map(repr, record)) or 'none'}. Set {cure}"
        value = record[self.field]
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return (
                f"a conversation in {self.field!r}, not a string. Use data=chat, or write each as "
                f"apply_chat_template(messages, tokenize=False) does, and set {self.section}.field to that."
            )
        shown = json.dumps(value) if isinstance(value, int | float | None) else f"a {type(value).__name__}"
        return f"{shown} in {self.field!r}, not a string. Mend it, or set {cure}"


def unpacked_name(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in UNPACKERS else path


def suffix(path: Path) -> str:
    return unpacked_name(path).suffix.lower()


@cache
def _source_names() -> frozenset[str]:
    """Such as "*.py" and "makefile"."""
    return frozenset(name.lower() for _, _, names, _ in get_all_lexers(plugins=False) for name in names)


def is_source_code(path: Path) -> bool:
    names = {f"*{suffix(path)}", unpacked_name(path).name.lower()}
    return suffix(path) not in (*PROSE, *RECORDS) and not names.isdisjoint(_source_names())


def default_unit(path: Path) -> str:
    return "file" if is_source_code(path) else "paragraph"


def changed(name: object) -> InputError:
    return InputError(f"{name} changed while it was being read. Start again once it is complete.")


def in_batches(items: Iterable[T], size: Callable[[T], int], enough: int) -> Iterator[list[T]]:
    """Lists of items, each of which ends as soon as their sizes add up to `enough`."""
    batch = []
    total = 0
    for item in items:
        batch.append(item)
        if (total := total + size(item)) >= enough:
            yield batch
            batch = []
            total = 0
    if batch:
        yield batch


def _without_nul(text: str) -> str:
    if "\0" in text:  # unmarked UTF-16 and tar files are valid UTF-8
        raise UnicodeError
    return text


def _split(pieces: Iterator[str], at: str, most: int) -> Iterator[str]:
    rest = ""
    for piece in pieces:
        *whole, rest = re.split(at, rest + piece)
        yield from whole
        if len(rest) > most:
            # A file with no blank lines would otherwise be held whole.
            cut = max(rest.rfind("\n"), 0) or max(rest.rfind(" "), 0) or len(rest)
            yield rest[:cut]
            rest = rest[cut:]
    yield rest


def _too_long(place: str) -> InputError:
    return InputError(f"{place} is longer than the limit of {LONGEST:,} characters. Split or remove it.")


def _lines(stream: TextIO, name: str, first: str = "") -> Iterator[str]:
    lines = chain([first] if first else [], iter(partial(stream.readline, LONGEST + 1), ""))
    for number, line in enumerate(lines, 1):
        if len(line) > LONGEST:
            raise _too_long(f"Line {number} of {name}")
        yield _without_nul(line)


def _values(stream: TextIO, name: str) -> Iterator[tuple[Any, str]]:
    """The values of JSON Lines, or of one array."""
    start = ""
    while not start.strip("\ufeff \t\n") and (character := stream.read(1)):
        start += character
    if start.endswith("["):
        yield from _elements(stream, name, 1 + start.count("\n"))
        return
    *blank, start = start.split("\n")
    lines = _lines(stream, name, start + stream.readline(LONGEST))
    for number, line in enumerate(lines, 1 + len(blank)):
        if line := line.strip().strip("\ufeff\x1a"):
            place = f"Line {number} of {name}"
            try:
                record = DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                raise _not_json(place, error) from None
            yield record, place


def _elements(stream: TextIO, name: str, line: int) -> Iterator[tuple[Any, str]]:
    """The rest of an array whose bracket has been read. `json.load` would hold all of it in memory."""
    text = ""
    at = 0
    for number in count(1):
        while True:
            start = SPACE.match(text, at).end()  # type: ignore[union-attr]
            place = f"Record {number} (line {line + text.count(chr(10), at, start)}) of {name}"
            try:
                empty = number == 1 and text.startswith("]", start)
                record, end = (None, start) if empty else DECODER.raw_decode(text, start)
                end = SPACE.match(text, end).end()  # type: ignore[union-attr]
                if not text.startswith((",", "]"), end):
                    raise json.JSONDecodeError("Expecting , or ] after it", "", 0)
                break
            except (ValueError, RecursionError) as error:
                if len(text) - at > LONGEST:
                    raise _too_long(f"{place} is not JSON, or") from None
                if not (more := stream.read(max(PIECE, len(text) - at))):
                    raise _not_json(place, error) from None
                text = text[at:] + _without_nul(more)
                at = 0
        if not empty:
            yield record, place
        line += text.count("\n", at, end)
        at = end + 1
        if text[end] == "]":
            break
    if (text[at:] + stream.read(PIECE)).strip():
        raise InputError(f"{name} goes on after its array, on line {line}. Write one object on each line.")


def _not_json(place: str, error: Exception) -> InputError:
    reason = getattr(error, "msg", "too large").removesuffix(" at")
    return InputError(
        f"{place} is not JSON ({reason}). Write one whole object on each line, or one array of them."
    )


def _delimited(stream: TextIO, name: str, delimiters: str) -> Iterator[Record]:
    """Every cell is text, as it was written: nothing is taken for a number, a date or a missing value."""
    csv.field_size_limit(max(LONGEST, csv.field_size_limit()))
    lines = _lines(stream, name)
    first = [next(lines, "").removeprefix("\ufeff")]
    while first[-1].isspace():
        first.append(next(lines, ""))
    header = first[-1]
    delimiter = delimiters[0]
    with suppress(csv.Error):  # a single column has none
        delimiter = csv.Sniffer().sniff(header[:4096].rstrip("\r\n"), delimiters).delimiter
    spaced = header.count(f"{delimiter} ") == header.count(delimiter) > 0
    rows = csv.reader(chain(first, lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    names: list[str] = []
    place = f"Line 1 of {name}"
    try:
        for row in rows:
            if not "".join(row).strip():
                pass
            elif not names:
                names = [cell.strip() for cell in row]
                if twice := [each for each in names if each and names.count(each) > 1]:
                    raise InputError(f"{place} names the column {twice[0]!r} twice. Rename one.")
            elif len(row) < len(names) or any(row[len(names) :]):
                raise csv.Error(f"{len(row)} cells, where the first line names {len(names)}")
            else:
                yield dict(zip(names, row, strict=False)), place
            place = f"Line {rows.line_num + 1} of {name}"
    except csv.Error as error:
        raise InputError(
            f"{place} is not a row of the table ({error}). Begin with the columns' names, and put a cell in "
            f'quotes if it has {delimiter!r}, a line break or a quote, which is then written "".'
        ) from None


def _rows(file: File, column: str | None) -> Iterator[Record]:
    import pyarrow

    places = (f"Row {number} of {file.path}" for number in count(1))
    try:
        for batch in _batches(file, column):
            kinds = {field.name: field.type for field in batch.schema}
            large = batch.nbytes > LONGEST
            for part in (batch.slice(row, 1) for row in range(len(batch))) if large else [batch]:
                if part.nbytes > LONGEST:
                    raise _too_long(next(places))
                rows = part.to_pylist()
                if column is None:
                    rows = [{name: _as_written(row[name], kinds[name]) for name in row} for row in rows]
                yield from zip(rows, places, strict=False)
    except (OSError, UnicodeError, pyarrow.ArrowException) as error:
        raise InputError(
            f"Cannot read {file.path} as {file.kind[1:].title()} ({first_line(error)}). Download or write it again."
        ) from None


def _batches(file: File, column: str | None) -> Iterator[Any]:
    """With every column, if the table lacks `column`, so that a message can name them."""
    from pyarrow import ipc, parquet

    with ExitStack() as stack:
        source = stack.enter_context(file.unpacked())
        if file.compression in UNPACKERS:  # a table keeps its index at its end
            packed = source
            source = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(packed, source)
            source.seek(0)
        if file.kind == ".parquet":
            table = parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
            columns = [column] if column in table.schema_arrow.names else None
            yield from table.iter_batches(256, columns=columns, use_threads=False)
            return
        if source.peek(6).startswith(b"ARROW1"):  # Arrow's two formats share a suffix
            table = ipc.open_file(source)
            batches = map(table.get_batch, range(table.num_record_batches))
        else:
            batches = table = ipc.open_stream(source)
        yield from (batch.select([column]) if column in table.schema.names else batch for batch in batches)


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
