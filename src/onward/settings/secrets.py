"""What counts as a secret: a value with the shape of a credential, or one under a credential's name."""

import re

BLANK = "***"

_SHAPED = re.compile(
    "|".join(
        (
            r"\b(?:hf|gh[pousr]|api_org)_[A-Za-z0-9]{30,}",
            r"(?<![\w-])(?:sk-|glpat-|xox[a-z]-|github_pat_|wandb_v1_)(?=[\w-]*\d)[\w-]{20,}",
            r"\b(?:A[KS]IA[A-Z0-9]{16}|AIza[\w-]{35}|dapi[0-9a-f]{32})\b",
            r"(?<![\w-])eyJ[\w-]{10,}\.eyJ[\w-]{10,}\.[\w-]+",
            r"(?<=PRIVATE KEY-----)[A-Za-z0-9+/=\s\\]{64,}",
            r"(?:(?<=Bearer )|(?<=Basic )|(?<=wandb login )|(?<=[?&]sig=))(?=[\w.+/=%-]*\d)[\w.+/=%-]{12,}",
            r"(?<=hooks\.slack\.com/services/)[\w/]{20,}",
        )
    )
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
_ASSIGNED = re.compile(
    rf"(?i)(?<![\w.-])(?=[\w.-]{{0,80}}(?:pass|pwd|secret|key|token))(?P<name>[\w.-]{{0,80}}?(?:{_NAMES}|token))"
    r"""(?:["']?\]?(?: ?: ?str)?[ \t]*(?P<sign>[:=])[ \t]*|[ ])"""
    r"""(?:(?P<quote>["'])(?P<quoted>[^"'\n]*)(?P=quote)|(?P<bare>[^\s"'&;,)\]}]+))"""
)
# Nothing, a variable, a placeholder, or the file that holds the secret.
_STAND_IN = re.compile(
    r"|(?i:null|none|true|false)|[*?]+|\$[A-Z0-9_]+|\$[a-z_]+|<.*>|\[.*\]|(\\?\$[({]|[`{]|~/|\.+/).*"
    r"|/[\w.-]*(/.*)?|.*\.(json|pem|txt)"
)
_DEFAULT = re.compile(r"\$\{oc\.env:\w+,\s*['\"]?([^'\"{}]*)['\"]?\}")


def is_secret(name: str, value: object) -> bool:
    """Whether all of `value` is one, going by the key or variable that it stands under."""
    if type(value) not in (str, int) or (isinstance(value, int) and "pass" not in name.lower()):
        return False
    text = _DEFAULT.sub(r"\1", str(value))
    if _STAND_IN.fullmatch(text):
        return False
    if _NAME.search(name):
        return len(text) > 3 or "pass" in name.lower()
    if not name.lower().endswith("token") or not re.fullmatch(r"[\w.:+/=~-]{8,}", text, re.ASCII):
        return False
    if name.lower().rpartition(".")[2].lstrip("-") == "token":
        return len(text) >= 16 or bool(re.search(r"[\d-]", text))
    return any(re.search(r"\d", run) for run in re.findall(r"[A-Za-z0-9]{16,}", text))


def find(text: str, *, code: bool = False) -> list[tuple[int, int]]:
    """Where the secrets in `text` start and end. In `code`, only a string can be one."""
    spans = [match.span() for pattern in (_SHAPED, _URI_PASSWORD) for match in pattern.finditer(text)]
    position = 0
    while match := _ASSIGNED.search(text, position):
        part = "quoted" if match["quote"] else "bare"
        given = match["sign"] or match["name"].startswith("--")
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
