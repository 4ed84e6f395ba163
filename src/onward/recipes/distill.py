"""`task=distill`: a language model learns a frozen teacher's distribution over each next token."""

import os
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import onward
from onward import InputError, Loss, Trainer, deferred
from onward.recipes import probes
from onward.recipes.checks import Amount, checked
from onward.recipes.chunked_loss import per_target
from onward.recipes.huggingface import causal_lm, pretrained_tokenizer
from onward.recipes.next_token import NextToken, in_eval_mode, unpack
from onward.recipes.tokenizers import from_info
from onward.recipes.windows import PADDING
from onward.run.files import holds_result


class Distill(NextToken):
    """The KL divergence of the model from its teacher, at each target. Batches are those of `NextToken`.

    Every rank holds the whole teacher. A checkpoint has only its checksum.
    """

    self_contained = True
    perplexity = False
    replicated = True

    @checked("task", NextToken)
    def __init__(self, teacher: str, softening: Amount = 1.0, **options: Any) -> None:
        if not isinstance(teacher, str | os.PathLike):
            raise InputError("task.teacher is not set. Give a Hugging Face model's name or folder, or a run.")
        if not softening:
            raise InputError("task.softening=0 leaves no distribution. Give more than 0, such as 1 or 2.")
        super().__init__(**options)
        self.teacher = os.fspath(teacher)
        self.softening = softening
        self._teacher: nn.Module | None = None
        self._teaching = NextToken(chunk=self.chunk)
        self._checksum: int | None = None  # of the teacher that the run has learnt from

    def before_fit(self, trainer: Trainer) -> None:
        super().before_fit(trainer)
        self._teacher = self._checksum = None
        if trainer.fitting:  # a prediction needs no teacher
            self._load(trainer.model)

    def _examine(self, model: nn.Module, packed: bool, chunked: bool, evaluating: Callable[[], Any]) -> None:
        super()._examine(model, packed, self.chunk != 0, evaluating)

    def _load(self, model: nn.Module) -> nn.Module:
        teacher, tokenizer = load_teacher(self.teacher)
        ours = from_info(self._info.get("tokenizer"))
        require_same_vocabulary(self.teacher, [model, teacher], [ours, tokenizer])
        context = self._info.get("context") or 0
        if (limit := probes.context_of(teacher)) and limit < context:
            raise InputError(
                f"task.teacher={self.teacher} takes {limit} tokens at most, and data.context is {context}. Lower it."
            )
        deferred.fill(teacher.parameters())
        checksum = 0
        for each in teacher.parameters():
            checksum = zlib.crc32(each.detach().flatten().view(torch.uint8).numpy().data, checksum)
        self._note(checksum)
        weight = next(model.parameters())
        teacher.requires_grad_(False).eval()
        teacher.to(weight.device, weight.dtype if weight.dtype == torch.float64 else None)
        packed = bool(self._info.get("packed"))
        self._teaching._examine(teacher, packed, self.chunk != 0, partial(in_eval_mode, teacher))
        self._teacher = teacher
        return teacher

    def _note(self, checksum: int) -> None:
        if self._checksum not in (None, checksum):
            raise InputError(
                f"task.teacher={self.teacher} has other weights than this run has learnt from so far. "
                "Put those back, or set task.teacher to the checkpoint or copy that has them."
            )
        self._checksum = checksum

    def state_dict(self) -> dict[str, Any]:
        return {"teacher": self.teacher, "checksum": self._checksum}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("teacher") == self.teacher:
            self._note(state["checksum"])

    def _loss_of_rows(
        self, model: nn.Module, inputs: Tensor, targets: Tensor, positions: Tensor | None = None
    ) -> Loss:
        teacher = torch.compiler.disable(self._load)(model) if self._teacher is None else self._teacher
        if positions is not None and not self._teaching._takes_packs:
            inputs, targets = torch.compiler.disable(unpack)(inputs, targets, positions)
            positions = None
        with torch.no_grad():
            taught = self._teaching.logits(teacher, inputs, targets, positions)
        logits = self.logits(model, inputs, targets, positions)
        divergence, entropy = per_target(self._scores, targets, logits, taught).flatten(1).sum(-1)
        loss = Loss(divergence, (targets != PADDING).sum(), {"cross_entropy": entropy})
        return self._with_auxiliary(model, loss, logits.auxiliary)

    def _scores(self, ids: Tensor, student: Tensor, teacher: Tensor) -> Tensor:
        size = min(student.size(1), teacher.size(1))  # either may have rows to spare
        ours = (student / self.softening).log_softmax(-1)[:, :size]
        theirs = (teacher[:, :size] / self.softening).log_softmax(-1)
        # The square keeps the gradient's size as the distributions flatten.
        divergence = F.kl_div(ours, theirs, reduction="none", log_target=True).sum(-1) * self.softening**2
        return torch.stack([divergence, F.cross_entropy(student.detach(), ids, reduction="none")])


def load_teacher(name: str) -> tuple[nn.Module, Any]:
    """With its tokenizer, or None if it was saved without."""
    folder = os.path.expanduser(name)
    if holds_result(folder):
        run = onward.Run(folder)
        step = run.step  # it may still be training
        return run.model(step), run.tokenizer(step)
    if os.path.isfile(folder):  # from a config, the weights would be random
        raise InputError(f"task.teacher={name} is a file. Name the model's folder, or a run.")
    try:
        model = causal_lm(name)
    except InputError as error:
        raise InputError(str(error).replace("model.name", "task.teacher")) from None
    bare = os.path.isdir(folder) and not any(each.startswith("tokenizer") for each in os.listdir(folder))
    return model, None if bare else pretrained_tokenizer("task.teacher", name)


def require_same_vocabulary(name: str, models: list[nn.Module], tokenizers: list[Any]) -> None:
    """By the tokenizers if both are known, and else by the models' sizes. The teacher's are second."""
    ours, theirs = map(_vocabulary, tokenizers)
    if not (ours and theirs):
        ours, theirs = (range(probes.vocabulary_of(each) or 0) for each in models)
    if ours and theirs and ours != theirs:
        sizes = f"{len(theirs):,} tokens against {len(ours):,}"
        raise InputError(
            f"task.teacher={name} has another vocabulary than this model ({sizes}), so their ids stand for "
            "different text. Name a teacher with the same tokenizer."
        )


def _vocabulary(tokenizer: Any) -> Any:
    return (
        tokenizer.backend.get_vocab()
        if hasattr(tokenizer, "backend")
        else getattr(tokenizer, "characters", None)
    )
