"""Text from a language model: what it is given, where it stops, and how its tokens are read."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch
from torch import nn

from onward import InputError
from onward.recipes.chat_template import Message, Template, shared_start
from onward.recipes.checks import number, whole
from onward.recipes.decoding import Decoder, Request, can_generate
from onward.recipes.probes import context_of, uses_flash
from onward.recipes.tokenizers import Pretrained, Slow, Tokenizer, from_info

log = logging.getLogger(__name__)

LONGEST = 2_000_000  # characters in a prompt; tokenizing takes hundreds of bytes for each
SAMPLING: dict[str, Any] = {"tokens": 200, "temperature": 0.8, "slide": True}


class Prompt(NamedTuple):
    """The ids that a model is given. `stops` end its reply, and are None if it is to continue a text."""

    ids: list[int]
    stops: Sequence[int] | None = None
    seed: str | None = None  # of its draws; None: they follow from torch's global generator

    def repeated(self, times: int, seed: object) -> list["Prompt"]:
        """For that many samples, each with draws of its own, which `seed` alone decides."""
        return [self._replace(seed=f"{seed} {number}") for number in range(times)]


class Completion(NamedTuple):
    """What follows a prompt, without `end`, the id that ends it. `finish_reason` is stop, length or context."""

    ids: list[int]
    text: str
    finish_reason: str
    end: int | None = None


class Prompter:
    """Renders texts and conversations as training does. If `chat`, a text is a question: by default, after chats."""

    def __init__(self, tokenizer: Tokenizer, chat: bool | None = None) -> None:
        self.tokenizer = tokenizer
        self.chat = is_chat(tokenizer) if chat is None else chat

    @cached_property
    def template(self) -> Template:
        return Template(self.tokenizer)

    @cached_property
    def _stops(self) -> list[int]:
        return self.template.stops()

    def __call__(self, given: str | list[Message], options: Mapping[str, Any] | None = None) -> Prompt:
        if len(str(given)) > LONGEST:
            raise InputError(f"The prompt is longer than the limit of {LONGEST:,} characters. Shorten it.")
        if isinstance(given, str) and not self.chat:
            return Prompt(self._opening(given) or [getattr(self.tokenizer, "start", 0)])
        messages = [{"role": "user", "content": given}] if isinstance(given, str) else given
        return Prompt(self.template.prompt(messages, options), self._stops)

    def _opening(self, text: str) -> list[int]:
        tokenizer = self.tokenizer
        ids = list(tokenizer.encode(text))
        closes = isinstance(tokenizer, Pretrained | Slow) and tokenizer.encode("")[-1:] == [tokenizer.end]
        if closes and ids[-1:] == [tokenizer.end]:
            ids.pop()  # this tokenizer closes every text, but the prompt is to go on
        return ids


def complete_all(
    model: nn.Module,
    tokenizer: Any,
    prompts: Sequence[Prompt],
    *,
    tokens: int | None = None,
    temperature: float = 0.0,
    top_k: int | None = None,
    context: int | None = None,
    slide: bool = False,
    batch_size: int | None = None,
) -> list[Completion]:
    """Up to `tokens` more for each. `tokenizer` may be the vocabulary's `range`.

    A model of transformers sees all that it has written, as in its own `generate`, and ends where its positions do.
    Any other, or any with `slide`, goes on from the last `context` tokens.
    """
    tokens = None if tokens is None else whole("tokens", tokens, least=0)
    decoder = Decoder(
        model,
        len(tokenizer),
        temperature=number("temperature", temperature),
        top_k=None if top_k is None else whole("top_k", top_k),
        limit=(context or context_of(model)) if slide else limit_of(model, context),
        slide=slide or not can_generate(model),
    )
    ends = ends_of(tokenizer, getattr(model, "generation_config", None))
    requests = [
        Request(
            ids, usual_length(stops is not None) if tokens is None else tokens, {*ends, *(stops or ())}, seed
        )
        for ids, stops, seed in prompts
    ]
    return [
        Completion(ids, "" if isinstance(tokenizer, range) else said(tokenizer, prompt, ids), reason, end)
        for prompt, (ids, reason, end) in zip(prompts, decoder(requests, batch_size), strict=True)
    ]


def complete(model: nn.Module, tokenizer: Any, prompt: Prompt, **options: Any) -> Completion:
    return complete_all(model, tokenizer, [prompt], **options)[0]


def limit_of(model: nn.Module, context: int | None) -> int | None:
    """The longest prompt for a model that trained on rows of `context` tokens."""
    return context_of(model) if can_generate(model) else context or context_of(model)


def require_fit(model: nn.Module, context: int | None, length: int, place: str, *, chat: bool) -> None:
    """A model that writes on from its last tokens can do so with any text. A chat would lose its template."""
    if not (limit := limit_of(model, context)) or length <= limit:
        return
    if chat or can_generate(model):
        raise InputError(f"{place} has {length:,} tokens, and the model takes {limit:,} at most. Shorten it.")
    _warn_once(f"{place} has {length:,} tokens, so the model continues its last {limit:,}.")


_warn_once = lru_cache(1)(log.warning)


def ends_of(tokenizer: Any, config: Any) -> list[int]:
    """The ids that end any text: the run's, and those of the base's generation config, if it has this vocabulary."""
    end = getattr(tokenizer, "end", None)
    own = [*getattr(tokenizer, "stops", ()), *([] if end is None else [end])]
    named = getattr(config, "eos_token_id", None)
    if end is None or named is None:
        return own
    named = [named] if isinstance(named, int) else list(named)
    if isinstance(tokenizer, Pretrained) and {*own, *tokenizer.backend.get_added_tokens_decoder()}.isdisjoint(
        named
    ):
        return own
    return list(dict.fromkeys([*own, *named]))


def ends_turns(tokenizer: Pretrained, config: Any) -> bool:
    """Whether the model stops where its template ends a reply. Some base models have a template too, and do not."""
    with suppress(InputError):  # it has no template that can show a reply
        return not set(Template(tokenizer).stops()).isdisjoint(ends_of(tokenizer, config))
    return False


def verbatim(tokenizer: Any, ids: Sequence[int]) -> str:
    """With its special tokens, which mark reasoning and calls."""
    if isinstance(tokenizer, Pretrained):
        return str(tokenizer.backend.decode(list(ids), skip_special_tokens=False))
    return str((tokenizer.tokenizer if isinstance(tokenizer, Slow) else tokenizer).decode(list(ids)))


def said(tokenizer: Any, prompt: Prompt, ids: list[int]) -> str:
    """A continuation is read with its prompt, since many tokenizers drop the space that a text begins with."""
    if prompt.stops is not None or not tokenizer.decode(prompt.ids):
        return verbatim(tokenizer, ids)
    text = verbatim(tokenizer, prompt.ids + ids)
    return text[len(shared_start(text, verbatim(tokenizer, prompt.ids))) :]


def as_served(model: nn.Module) -> AbstractContextManager[Any]:
    """Takes the run's autocast from a model of transformers that can do without, as its export does."""
    weights = list(model.parameters())
    if not can_generate(model) or uses_flash(model) or any(each.element_size() < 4 for each in weights):
        return nullcontext()
    return torch.autocast(weights[0].device.type, enabled=False)


def usual_length(chat: bool) -> int:
    return 256 if chat else 64


def is_chat(tokenizer: Any) -> bool:
    """Whether its model was trained on chats."""
    return getattr(tokenizer, "chat", False)


def generate(model: nn.Module, tokenizer: Tokenizer, prompt: str = "", **options: Any) -> str:
    """`prompt` and a sample of what follows. The options are those of `complete_all`."""
    tokenizer = from_info(tokenizer)
    drawn = complete(model, tokenizer, Prompter(tokenizer, chat=False)(prompt), **{**SAMPLING, **options})
    return str(tokenizer.decode(tokenizer.encode(prompt))) + drawn.text


def reply(model: nn.Module, tokenizer: Tokenizer, messages: list[Message], **options: Any) -> str:
    """A sample of the assistant's next turn."""
    tokenizer = from_info(tokenizer)
    prompt = Prompter(tokenizer)(messages)
    return complete(model, tokenizer, prompt, **{**SAMPLING, **options}).text


def show(model: nn.Module, tokenizer: Any, info: Mapping[str, Any], prompt: str = "", **options: Any) -> str:
    """A sample for the log. After chats it is a reply, by default to a question from the data."""
    if not is_chat(tokenizer):
        return generate(model, tokenizer, prompt, context=info.get("context"), **options)
    messages = [{"role": "user", "content": prompt}] if prompt or "example" not in info else info["example"]
    answer = reply(model, tokenizer, messages, context=info.get("context"), **options)
    turns = [*messages[-1:], {"role": "assistant", "content": answer}]
    return "\n".join(f"{turn['role']}: {turn.get('content')}" for turn in turns)
