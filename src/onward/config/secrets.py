"""Keeps secrets out of sight. One is a value with the shape of a credential, or one under a credential's name."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from onward.config import trees

BLANK = "***"

_SHAPED = re.compile(
    "|".join(
        (
            r"\b(?:hf|gh[pousr]|api_org)_[A-Za-z0-9]{30,}",
            r"(?<![\w-])(?:glpat-|xox[a-z]-|github_pat_|wandb_v1_)(?=[\w-]*\d)[\w-]{20,}",
            r"(?<![\w-])sk-(?=[\w-]*\d)(?=(?:proj|ant|or|live|test)-|[\w-]*[A-Za-z0-9]{14})[\w-]{20,}",
            r"\b(?:A[KS]IA[A-Z0-9]{16}|AIza[\w-]{35}|dapi[0-9a-f]{32})\b",
            r"(?<![\w-])eyJ[\w-]{10,}\.eyJ[\w-]{10,}\.[\w-]+",
            r"(?<=PRIVATE KEY-----)[A-Za-z0-9+/=\s\\]{64,}",
            r"(?:(?<=Bearer )|(?<=wandb login )|(?<=[?&]sig=))(?=[\w.+/=%-]*\d)[\w.+/=%-]{12,}",
            r"(?<=hooks\.slack\.com/services/)[\w/]{20,}",
        )
    )
)
# The group is the secret.
_IN_A_COMMAND = re.compile(
    r"""(?:\bsshpass -p ?|\bdocker login .{0,200}?-p |\bcurl .{0,200}?(?:-u|--user) ["']?[\w.@-]+:"""
    r"""|[Aa]uthorization["']?: ["']?[A-Z][a-z]+ )["']?([^\s"'$`{<*\\][^\s"']*)"""
)
_URI_PASSWORD = re.compile(
    r"""(?<=://)(?:\$\{[^{}]*\}|[^/:@\s"'{}]*):(?!\\?\$\{|\$[A-Z_]+@|\{|%s@)[^\s/"']+(?=@(?!sha256:))"""
)
# Not any `_token` or `_key`: most of those belong to a vocabulary or a dict.
_NAMES = (
    r"passw(?:or)?d|passphrase|secret|(?<![a-z])(?:pwd|(?:db|ftp|smtp|proxy)_pass)"
    r"|(?:api|access|account|secret|private|license|wandb|openai)[_.-]?key"
    r"|(?:api|access|auth|bearer|hf|hub|gh|gitlab|huggingface|refresh|session|tracking)[_.-]?token"
)
_NAME = re.compile(rf"(?i)(?:{_NAMES})$")
# Under these names it takes a value that is no mere word. A capital name is a variable's.
_DOUBTFUL = {
    r"(?i)(?:^|[.-])token$": r"(?=.{16}|.*[\d-])[\w.:+/=~-]{8,}",
    r"(?<!EOS)(?<!BOS)(?<!PAD)_TOKEN$": r"(?=.{16}|.*[\d-])[\w.:+/=~-]{8,}",
    r"(?i)token$": r"(?=.*\d[A-Za-z]+\d|.*-\d{4}|.*\d{6}|.*(?=[A-Za-z]{0,99}\d)[A-Za-z0-9]{16})[\w.:+/=~-]{8,}",
    r"_KEY$": r"(?=.*\d)[\w+/=-]{20,}",
    r"(?i)key$": r"(?=\d*(?:\D+\d+){3})(?=.*[a-z])(?=.*[A-Z])[A-Za-z0-9]{20,}",
    r"_PASS$": r"\S{6,}",
    r"(?i)(?:^|\.)pass$": r"(?=.*\d)\S{6,}",
    r"(?i)(?:^|[._])(?:auth|credentials)$": r"[\w.@-]+:[^\s/:]+",
    r"(?i)authorization$": r"[A-Z][a-z]+ \S+",
}
_ASSIGNED = re.compile(
    rf"(?i)(?<![\w.-])(?=[\w.-]{{0,80}}(?:pass|pwd|secret|key|token))(?P<name>[\w.-]{{0,80}}?(?:{_NAMES}|token|_key|_pass))"
    r"""(?:["']?\]?(?: ?: ?str)?[ \t]*(?P<sign>[:=])[ \t]*|[ ])"""
    r"""(?:(?P<quote>["'])(?P<quoted>[^"'\n]*)(?P=quote)|(?P<bare>[^\s"'&;,)\]}]+))"""
)
# Nothing, a variable, a placeholder, or the file that holds the secret.
_STAND_IN = re.compile(
    r"|(?i:null|none|true|false)|[*?]+|\$[A-Z0-9_]+|\$[a-z_]+|<.*>|\[.*\]|(\\?\$[({]|[`{]|~/|\.+/).*"
    r"|/[\w.-]*(/.*)?|.*\.(json|pem|txt)"
)
_DEFAULT = re.compile(r"\$\{oc\.env:\w+,\s*['\"]?([^'\"{}]*)['\"]?\}")
_ENV = re.compile(r"\$\{\s*oc\.env\s*:\s*['\"]?(\w+)")
# Shorter values are too likely to stand in a message by chance.
_SHORTEST_SECRET = 6


def is_secret(name: str, value: object) -> bool:
    """Whether all of `value` is one, going by the key or variable that it stands under."""
    if type(value) not in (str, int) or (isinstance(value, int) and "pass" not in name.lower()):
        return False
    text = _DEFAULT.sub(r"\1", str(value))
    if _STAND_IN.fullmatch(text) or "${oc.env:" in text:
        return False
    if _NAME.search(name):
        return len(text) > 3 or "pass" in name.lower()
    return any(
        re.search(ending, name) and re.fullmatch(shape, text, re.ASCII) for ending, shape in _DOUBTFUL.items()
    )


def find(text: str, *, code: bool = False) -> list[tuple[int, int]]:
    """Where the secrets in `text` start and end. In `code`, only a string can be one."""
    spans = [match.span() for pattern in (_SHAPED, _URI_PASSWORD) for match in pattern.finditer(text)]
    spans += [match.span(1) for match in _IN_A_COMMAND.finditer(text)]
    position = 0
    while match := _ASSIGNED.search(text, position):
        part = "quoted" if match["quote"] else "bare"
        given = match["sign"] or match["name"].startswith("--")
        if match["sign"] == ":" and re.fullmatch(r"\w ", text[max(0, match.start() - 2) : match.start()]):
            given = bool(re.search(r"[A-Za-z]\d|\d[A-Za-z]|\w[_-]\w", match[part]))  # else it is a sentence
        position = match.end("name")  # the value may hold another assignment
        if given and (match["quote"] or not code) and is_secret(match["name"], match[part]):
            spans.append(match.span(part))
            position = match.end()
    return sorted(spans)


def blank(text: str, *, code: bool = False) -> str:
    pieces = []
    done = 0
    for start, end in find(text, code=code):
        if start >= done:
            pieces += [text[done:start], BLANK]
        done = max(done, end)
    return "".join([*pieces, text[done:]])


def in_config(config: Mapping[str, Any]) -> dict[str, list[str]]:
    """The secrets that are written out in `config`, by key."""
    found = {}
    for key, value in trees.flatten(config, lists=True).items():
        if is_secret(re.sub(r"\[\d+\]", "", key), value):
            found[key] = [str(value)]
        elif isinstance(value, str) and (places := find(value)):
            found[key] = [value[start:end] for start, end in places]
    return found


def blank_tree(node: Any, key: str = "") -> Any:
    """A config, or the value of its `key`, as it may leave the run."""
    if isinstance(node, Mapping):
        if node.get("$") == "tensor":  # a checkpoint's, whose `key` says where it is
            return node
        return {name: blank_tree(item, f"{key}.{name}") for name, item in node.items()}
    if isinstance(node, list):
        return [blank_tree(item, key) for item in node]
    if is_secret(key, node):
        return BLANK
    return blank(node) if isinstance(node, str) else node


def redactor(config: Mapping[str, Any]) -> Callable[[str], str]:
    """Takes out of a text what looks like a secret, the secrets here, and the variables that `config` reads."""
    read = set(_ENV.findall(repr(config)))
    known = {value: BLANK for values in in_config(config).values() for value in values}
    for name, value in os.environ.items():
        if name in read or is_secret(name, value):
            known[value] = f"${{oc.env:{name}}}"
    values = sorted((value for value in known if len(value) >= _SHORTEST_SECRET), key=len, reverse=True)
    pattern = re.compile("|".join(map(re.escape, values)) or "(?!)")
    return lambda text: blank(pattern.sub(lambda match: known[match[0]], text))


def redact(text: str, config: Mapping[str, Any]) -> str:
    return redactor(config)(text)
