"""What a checkpoint keeps of the tokenizer in a dataset's `info`. `recipes.tokenizers` reads it back."""

import base64
import json
import tempfile
from pathlib import Path
from typing import Any


def dumps(tokenizer: Any) -> str | None:
    """For one that works as the recipes' do, or those of `transformers` or `tokenizers`. None for any other."""
    if hasattr(tokenizer, "to_json"):
        return str(tokenizer.to_json())
    if all(hasattr(tokenizer, name) for name in ("encode", "convert_tokens_to_ids", "save_pretrained")):
        if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
            files = {name: base64.b64encode(data).decode() for name, data in _saved(tokenizer).items()}
            return json.dumps({"type": "transformers", "files": files})
        return of_backend(backend, tokenizer.eos_token_id, files=settings_files(tokenizer))
    if hasattr(tokenizer, "to_str") and hasattr(tokenizer, "token_to_id"):
        return of_backend(tokenizer, end_of(tokenizer))
    return None


def of_backend(backend: Any, end: int | None, **optional: Any) -> str:
    # transformers leaves its last call's options in the backend.
    described = {**json.loads(backend.to_str()), "truncation": None, "padding": None}
    given = {name: value for name, value in optional.items() if value}
    return json.dumps({"type": "pretrained", "end": end, "tokenizer": described, **given})


def end_of(backend: Any) -> int | None:
    """A bare tokenizer.json does not say which token ends a text, so it is known by its name."""
    names = ["<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<|eos|>", "<EOS>", "<end>"]
    names += ["<eot>", "<eod>", "<|end|>", "[SEP]"]
    return next((found for found in map(backend.token_to_id, names) if found is not None), None)


def settings_files(tokenizer: Any) -> dict[str, str]:
    """What `save_pretrained` writes beside the vocabulary: the settings, and the chat templates."""
    return {
        name: data.decode()
        for name, data in _saved(tokenizer).items()
        if name.endswith(("_config.json", "_map.json", ".jinja"))
    }


def _saved(tokenizer: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        files = sorted(filter(Path.is_file, Path(folder).rglob("*")))
        return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def same_vocabulary(first: str, second: str) -> bool:
    """Whether each id that both have stands for the same token, whatever their templates and settings."""
    if first == second:
        return True
    try:
        one, other = (json.loads(text) for text in (first, second))
        if one["type"] == other["type"] == "transformers":  # only its own class can read such a vocabulary
            return True
        added = {each["id"]: each["content"] for each in one["tokenizer"]["added_tokens"]}
        return one["tokenizer"]["model"]["vocab"] == other["tokenizer"]["model"]["vocab"] and all(
            added.get(each["id"], each["content"]) == each["content"]
            for each in other["tokenizer"]["added_tokens"]
        )
    except (ValueError, KeyError, TypeError):  # characters, or a user's own format
        return False
