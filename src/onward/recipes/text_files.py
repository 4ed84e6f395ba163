"""Reads text and records a piece at a time: plain text, JSON Lines, a JSON array, CSV, Parquet and Arrow."""

import bz2
import csv
import gzip
import json
import logging
import lzma
import re
import shutil
import tempfile
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from io import BufferedReader, TextIOWrapper
from itertools import chain, count
from pathlib import Path
from typing import Any, TextIO

from charset_normalizer.utils import identify_sig_or_bom
from pygments.lexers import get_all_lexers  # type: ignore[import-untyped]

from onward import InputError
from onward.errors import abridge
from onward.recipes.paths import earlier_paths, unreadable

log = logging.getLogger(__name__)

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

Record = tuple[dict[str, Any], str]  # and its place, as in "Line 3 of a.jsonl"


def check_document(key: str, unit: object) -> None:
    if unit not in (None, *BREAKS):
        raise InputError(f"{key}={unit} is unknown. Write paragraph, line or file.")


def _open_zstd(file: Path) -> Any:
    import pyarrow  # type: ignore[import-untyped]

    return BufferedReader(pyarrow.input_stream(file, "zstd"), 1 << 16)


UNPACKERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}


class TextFiles:
    """The `files` that the setting `key` names. `encoding` is for those without a byte-order mark.

    `section` is where the config has `encoding` and `field`.
    """

    def __init__(
        self,
        key: str,
        path: object,
        encoding: str | None,
        field: str,
        files: list[Path],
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
        self.files = files
        self._field_cure = f"{section}.field to the one that holds the text."
        self._section = section
        earlier = self.field and path in earlier_paths.get()
        self.prose = [file for file in files if earlier and self._lacks_column(file)]

    def _lacks_column(self, file: Path) -> bool:
        try:
            deque(self._texts(file) if suffix(file) in DELIMITED else (), 0)
        except InputError as error:
            log.warning(f"{file} is read as plain text, as when its run began. {error}", extra={"kept": True})
            return True
        return False

    def has_records(self, file: Path) -> bool:
        return suffix(file) in RECORDS and file not in self.prose

    def text(self) -> Iterator[str]:
        """All the files end to end, in pieces. A record is followed by a newline."""
        for file in self.files:
            if self.has_records(file):
                yield from _join_into_pieces(record + "\n" for record in self._texts(file))
            else:
                yield from self._pieces(file)

    def documents_in(self, file: Path, unit: str | None = None, *, whole: bool = False) -> Iterator[str]:
        """Each record, or each `unit` of plain text: by default a file of source code, or a paragraph of others.

        A long unit comes in parts. Of a file, or with `whole`, only one that is longer than a record may be.
        """
        if self.has_records(file):
            return filter(str.strip, self._texts(file))
        unit = unit or default_unit(file)
        most = LONGEST if whole or unit == "file" else PIECE
        parts = filter(str.strip, _split(self._pieces(file), BREAKS.get(unit, BLOCKS), most))
        return (
            parts if unit in ("file", "block") else (BLANK_LINES.sub("", part).rstrip("\n") for part in parts)
        )

    def records_in(self, file: Path, column: str | None = None) -> Generator[Record, None, None]:
        """Each object or row, with its place. Of Parquet, only `column` is read, if one is given."""
        kind = suffix(file)
        if kind in TABLES:
            yield from self._rows(file, column)
            return
        with self._open(file, "" if kind in DELIMITED else None) as stream:
            yield from (_delimited if kind in DELIMITED else _objects)(stream, str(file))

    @contextmanager
    def _open(self, file: Path, newline: str | None = None) -> Iterator[TextIO]:
        try:
            with _unpacked(file) as raw:
                named, mark = identify_sig_or_bom(raw.peek(4))
                marked = not mark.isascii()  # UTF-7's mark is also ordinary text.
                encoding = str(named if marked else self.encoding or "utf-8")
                if not marked and "\0" in raw.peek(4)[:4].decode(encoding, "ignore"):
                    raise UnicodeError
                yield TextIOWrapper(raw, encoding, newline=newline)
        except UnicodeError:
            if marked:
                raise InputError(
                    f"{file} is marked as {encoding}, but is cut short or damaged. Save it again as UTF-8."
                ) from None
            raise InputError(
                f"{file} is not {encoding} text. Unpack it if it is an archive, or else name its encoding, "
                f"as in {self._section}.encoding=cp1252 or {self._section}.encoding=utf-16-le."
            ) from None

    def _pieces(self, file: Path) -> Iterator[str]:
        with self._open(file) as stream:
            held = ""
            while piece := stream.read(PIECE):
                if "\0" in piece:  # unmarked UTF-16 and tar files are valid UTF-8
                    raise UnicodeError
                # Joining marked files with `cat` leaves their marks at the start of lines.
                piece = (held + piece if held else piece.removeprefix("\ufeff")).replace("\n\ufeff", "\n")
                held = piece[-1:]
                yield piece[:-1]
            yield held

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

        places = (f"Row {number} of {file}" for number in count(1))
        try:
            for batch in _batches(file, column):
                large = batch.nbytes > LONGEST
                for rows in (batch.slice(row, 1) for row in range(len(batch))) if large else [batch]:
                    if rows.nbytes > LONGEST:
                        raise _too_long(next(places))
                    yield from zip(_records(rows, nested=column is None), places, strict=False)
        except (OSError, UnicodeError, pyarrow.ArrowException) as error:
            reason = str(error).partition("\n")[0].rstrip(".")
            raise InputError(
                f"Cannot read {file} as {suffix(file)[1:].title()} ({reason}). Download or write it again."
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
        return text


def _too_long(place: str) -> InputError:
    return InputError(f"{place} is longer than the limit of {LONGEST:,} characters. Split or remove it.")


def _lines(stream: TextIO, name: str, first: str = "") -> Iterator[str]:
    lines = chain([first] if first else [], iter(partial(stream.readline, LONGEST + 1), ""))
    for number, line in enumerate(lines, 1):
        if len(line) > LONGEST:
            raise _too_long(f"Line {number} of {name}")
        yield line


def _objects(stream: TextIO, name: str) -> Iterator[Record]:
    """The objects of JSON Lines, or of one array."""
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
            yield _checked(record, place), place


def _elements(stream: TextIO, name: str, line: int) -> Iterator[Record]:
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
                text = text[at:] + more
                at = 0
        if not empty:
            yield _checked(record, place), place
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


def _checked(record: object, place: str) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise InputError(f'{place} is not an object. Write each record as one, as in {{"text": "..."}}.')
    return record


def _delimited(stream: TextIO, name: str) -> Iterator[Record]:
    """Every cell is text, as it was written: nothing is taken for a number, a date or a missing value."""
    csv.field_size_limit(max(LONGEST, csv.field_size_limit()))
    lines = _lines(stream, name)
    first = [next(lines, "").removeprefix("\ufeff")]
    while first[-1].isspace():
        first.append(next(lines, ""))
    header = first[-1]
    delimiters = "\t" if suffix(Path(name)) == ".tsv" else ",;\t|"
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


def _batches(file: Path, column: str | None) -> Iterator[Any]:
    """With every column, if the table lacks `column`, so that a message can name them."""
    from pyarrow import ipc, parquet

    with ExitStack() as stack:
        source = stack.enter_context(_unpacked(file))
        if file != unpacked_name(file):  # a table keeps its index at its end
            packed = source
            source = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(packed, source)
            source.seek(0)
        if suffix(file) == ".parquet":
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
    return file.with_suffix("") if file.suffix.lower() in UNPACKERS else file


def suffix(file: Path) -> str:
    return unpacked_name(file).suffix.lower()


@cache
def _source_names() -> frozenset[str]:
    """Such as "*.py" and "makefile"."""
    return frozenset(name.lower() for _, _, names, _ in get_all_lexers(plugins=False) for name in names)


def is_source_code(file: Path) -> bool:
    names = {f"*{suffix(file)}", unpacked_name(file).name.lower()}
    return suffix(file) not in (*PROSE, *RECORDS) and not names.isdisjoint(_source_names())


def default_unit(file: Path) -> str:
    return "file" if is_source_code(file) else "paragraph"


@contextmanager
def _unpacked(file: Path) -> Iterator[Any]:
    """The file's bytes, decompressed as they are read."""
    try:
        with UNPACKERS.get(file.suffix.lower(), partial(open, mode="rb"))(file) as content:
            yield content
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if isinstance(error, OSError) and error.errno:
            raise unreadable(OSError(error.errno, error.strerror, str(file))) from None
        raise InputError(
            f"{file} is cut short or damaged. Download it again, or if it is not compressed, "
            f"rename it to {unpacked_name(file).name}."
        ) from None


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
