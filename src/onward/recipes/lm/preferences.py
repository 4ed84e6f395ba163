"""`data=preferences`: for each prompt, a chosen reply and a rejected one, under the model's own template."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import takewhile
from operator import eq
from typing import Any

import numpy as np
from torch import Tensor

from onward import Data, InputError
from onward.errors import abridge
from onward.recipes.chat_template import DAY, Row, Template, set_date
from onward.recipes.checks import Count, Fraction, checked
from onward.recipes.conversations import TURNS, conversation, turns_of
from onward.recipes.files import open_sets
from onward.recipes.lm.chat import CONTEXT, chat_tokenizer, pad, report, validation
from onward.recipes.lm.chat_tokens import Chat, Chats, Reader, Tokenized, key_of
from onward.recipes.prompts import of_chats
from onward.recipes.rewards import any_case
from onward.recipes.text_files import RECORDS, Record, TextFiles

SIDES = ("chosen", "rejected")
FORMS = 'Give "prompt", "chosen" and "rejected", each a text or a list of {"role": ..., "content": ...}.'


def sides(record: dict[str, Any], place: str) -> list[dict[str, Any]]:
    """The record as two of `data=chat`. Sides that are whole conversations have their prompt in common."""
    given = record
    record = any_case(given)
    if missing := [name for name in SIDES if record.get(name) is None]:
        found = abridge(repr(name) for name, each in given.items() if each is not None) or "no fields"
        raise InputError(f'{place} has no "{missing[0]}", only {found}. {FORMS}')
    chosen, rejected = (turns_of(record[name], "assistant", name, place) for name in SIDES)
    asked = "prompt" if record.get("prompt") else "question"
    prompt = turns_of(record[asked], "user", asked, place) if record.get(asked) else []
    if not chosen[0]["role"] == rejected[0]["role"] == "assistant":
        shared = chosen[: shared_length(chosen[:-1], rejected[:-1])]
        chosen, rejected = chosen[len(shared) :], rejected[len(shared) :]
        if not (shared and chosen[0]["role"] == rejected[0]["role"] == "assistant"):
            raise InputError(
                f'{place}: "chosen" and "rejected" differ before the reply. Give them the same prompt.'
            )
        # Beside whole conversations, "prompt" mostly repeats their question.
        repeated = prompt == shared[: len(prompt)] or prompt[-1]["role"] == "user"
        prompt = shared if repeated else prompt + shared
    if not prompt:
        raise InputError(f'{place} has no "prompt". {FORMS}')
    rest = {**record, **dict.fromkeys(TURNS), "prompt": prompt}
    return [{**rest, "completion": each} for each in (chosen, rejected)]


def shared_length(one: Iterable[Any], other: Iterable[Any]) -> int:
    return sum(takewhile(bool, map(eq, one, other)))


class ChosenSides(TextFiles):
    """The same files, read as chats that end with the chosen reply."""

    def __init__(self, files: TextFiles) -> None:
        vars(self).update(vars(files))

    def records(self) -> Iterator[Record]:
        return ((sides(*each)[0], each[1]) for each in super().records())


class PairReader(Reader):
    def pairs(self, files: TextFiles) -> Iterator[Tokenized]:
        """Each has both its chats or none. Its key is the prompt's, so that no prompt is on both sides of a split."""
        keys = []

        def both() -> Iterator[Record]:
            for record, place in files.records():
                found = sides(record, place)
                chat = conversation(found[0], place)
                keys.append(key_of(chat.messages[: chat.first]))
                yield from ((each, place) for each in found)

        read = self.read(both())
        for number, (one, other) in enumerate(zip(read, read, strict=True)):
            if max(len(one.chats), len(other.chats)) > 1:
                raise InputError(
                    f"{one.place}: the chat template cannot show all the replies of a side at once. "
                    'Move all but the last to "prompt".'
                )
            lengths = one.length, other.length
            length = 0 if 0 in lengths else None if None in lengths else max(filter(None, lengths))
            chats = one.chats + other.chats if one.chats and other.chats else []
            if chats:  # from the same place, though a template gives one an empty block of reasoning
                firsts = [int(each.scored.argmax()) for each in chats]
                start = min(*firsts, shared_length(*(each.ids.tolist() for each in chats)))
                for each, first in zip(chats, firsts, strict=True):
                    each.scored[max(start, 1) : first] = True
            yield Tokenized(one.place, keys[number], chats, length)

    def _scored(self, row: Row, encoding: Any) -> Chat:
        """As in TRL, what the template writes after the last end of turn counts too."""
        chat = super()._scored(row, encoding)
        if chat.scored.any():
            chat.scored[np.flatnonzero(chat.scored)[-1] :] = True
        return chat


class Pairs:
    """Each sample is two of `Chats`: the chosen one and the rejected one."""

    def __init__(self, chats: Chats, prompts: Any, usable: set[int]) -> None:
        self._chats = chats
        self.prompts = prompts
        self.scored_prompts = partial(prompts, only=usable)
        self.fingerprint = chats.fingerprint

    def __len__(self) -> int:
        return len(self._chats) // 2

    def __getitem__(self, index: int) -> list[tuple[Tensor, Tensor, Tensor]]:
        return [self._chats[2 * index], self._chats[2 * index + 1]]


def collate(pairs: list[list[tuple[Tensor, Tensor, Tensor]]]) -> dict[str, tuple[Tensor, ...]]:
    """Under a name, so that no other task trains on the rejected replies as if they were good."""
    return {"pairs": pad([side for pair in pairs for side in pair], packed=False)}


@checked("data")
def preferences(
    path: str | None = None,
    tokenizer: str | None = None,
    context: Count = CONTEXT,
    val_fraction: Fraction = 0.1,
    val_path: str | None = None,
    test_path: str | None = None,
    split: str | None = None,
    template: str | None = None,
    encoding: str | None = None,
    truncate: bool = False,
    tokenizer_json: str | None = None,
    special_tokens: Sequence[str] = (),
    keep: Sequence[str] | str = (),
) -> Data:
    loaded = chat_tokenizer(tokenizer, template, tokenizer_json, special_tokens)
    loaded.split = loaded.split or "messages"
    set_date(loaded, DAY, replace=False)
    sets = open_sets(path, val_path, test_path, split, encoding, field="", suffixes=RECORDS)
    reader = PairReader(Template(loaded), context)
    read = {key: dict(enumerate(reader.pairs(files))) for key, files in sets.items()}
    for key, found in read.items():
        if not found:
            raise sets[key].empty("preferences")
        cuts = truncate or context != CONTEXT or key != "path"
        report(f"data.{key}", list(found.values()), context, truncate=cuts)
    if "val_path" not in read and val_fraction:
        held = validation(list(read["path"].values()), val_fraction, {})
        read["val_path"] = {index: read["path"].pop(index) for index in sorted(held)}
    loaded.stops = reader.stops()

    def dataset(key: str) -> Pairs | None:
        if key not in read:
            return None
        chats = Chats([chat for each in read[key].values() for chat in each.chats], context, pack=False)
        files = ChosenSides(sets.get(key, sets["path"]))
        usable = {index for index, each in read[key].items() if each.chats}
        return Pairs(chats, partial(of_chats, files, loaded, set(read[key]), keep), usable)

    info = {"vocab_size": len(loaded), "context": context, "tokenizer": loaded, "chat": True, "packed": False}
    info |= {"example": reader.example} if reader.example else {}
    return Data(dataset("path"), dataset("val_path"), test=dataset("test_path"), collate=collate, info=info)
