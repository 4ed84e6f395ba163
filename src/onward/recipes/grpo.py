"""`task=grpo`: group relative policy optimization, with one pass over each rollout."""

import math
import statistics
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from onward import Data, InputError, Loss, Trainer
from onward.host_copies import remember
from onward.recipes import generation
from onward.recipes.checks import Amount, Count, checked
from onward.recipes.chunked_loss import log_probs
from onward.recipes.decoding import can_generate, in_step
from onward.recipes.generation import Completion, Prompt
from onward.recipes.next_token import NextToken, in_eval_mode, padded
from onward.recipes.prompts import Query
from onward.recipes.reference import Reference
from onward.recipes.rewards import Rewards, exact_match, listed
from onward.recipes.windows import PADDING

LEAST_SPREAD = 1e-4  # added to a group's, as in TRL
NO_QUESTIONS = "task=grpo needs prompts with their records. Use data=questions."
ANSWERED = Rewards("reward", exact_match)  # refuses a record that has no answer


class Rollout(NamedTuple):
    """One completion. `written` includes the id that ends it, so that the model learns when to stop."""

    prompt: list[int]
    written: list[int]
    advantage: float


class GRPO(NextToken):
    """Samples `group` completions of each prompt, and makes likelier those that beat their group's mean reward.

    A sample is one prompt, so nothing can split a group. Every token of an update weighs the same.
    """

    self_contained = True
    perplexity = False
    replicated = True
    keeps_modes = True
    noisy_loss = True

    @checked("task", NextToken)
    def __init__(
        self,
        reward: Any,
        weights: Any = None,
        group: Count = 8,
        tokens: Count = 256,
        temperature: Amount = 1.0,
        beta: Amount = 0.0,
        show_every: int | str | None = "10%",
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._rewards = Rewards("reward", reward)
        if not (count := len(self._rewards.functions)):
            raise InputError(
                "task.reward is not set. Name a function of (completion, record), or exact_match."
            )
        self.weights = [1.0] * count if weights is None else listed(weights)
        finite = all(isinstance(each, int | float) and math.isfinite(each) for each in self.weights)
        if len(self.weights) != count or not finite:
            raise InputError(
                f"task.weights={weights} needs a number for each of task.reward's {count} functions."
            )
        self.group = group
        self.tokens = tokens
        self.predict_tokens = self.predict_tokens or tokens
        self.temperature = temperature
        self.beta = beta
        self.show_every = show_every
        self._trainer: Trainer | None = None
        self._shown = ""  # a group of the update in hand
        self._reference = Reference()
        if beta:
            self.state_dict = self._reference.state_dict
            self.load_state_dict = self._reference.load_state_dict

    def before_fit(self, trainer: Trainer) -> None:
        model = trainer.model
        if "longest" in trainer.data.info:
            length, place = trainer.data.info["longest"]
            if not can_generate(model):  # it would write on from its last tokens, which no loss can follow
                length += self.tokens - 1
                place += ", with task.tokens,"
            generation.require_fit(model, None, length, place, chat=True)
        if trainer.fitting:
            self._require_something_to_learn(trainer.data)
        model.eval()  # with dropout, the model that is trained would not be the one that sampled
        super().before_fit(trainer)
        self._trainer = trainer
        if self.beta:
            self._reference.before_fit(trainer)

    def _require_something_to_learn(self, data: Data) -> None:
        if "longest" not in data.info:
            raise InputError(NO_QUESTIONS)
        if not (self.group > 1 and self.temperature):
            raise InputError(
                "GRPO learns from how a prompt's completions differ. "
                "Give task.group 2 or more, and task.temperature more than 0."
            )
        # Hours later, a record could not be mended without changing the run's data.
        for each in (data.train, data.val, data.test):
            judges = [self._rewards] if each is data.train else [self._rewards, self._scorers]
            if isinstance(each, list) and any(exact_match in one.functions.values() for one in judges):
                for _, query in each:
                    ANSWERED("", query.record, query.place)

    def __call__(self, model: nn.Module, batch: Any) -> Loss:
        if not (isinstance(batch, Mapping) and "questions" in batch):
            raise InputError(NO_QUESTIONS)
        compiled = torch.compiler.is_compiling()
        roll_out = torch.compiler.disable(self._roll_out) if compiled else self._roll_out
        inputs, targets, advantages, metrics = roll_out(model, batch, compiled)
        count = metrics["length"][0]
        scored = targets != PADDING
        if not (self.beta or torch.is_grad_enabled()):
            return Loss(-(advantages * scored).sum(), count, metrics)
        temperature = self.temperature or 1.0
        if self.beta:
            before = self._reference(model, lambda: self.log_probs(model, inputs, targets, temperature))
        logits = self.logits(model, inputs, targets)
        now = log_probs(logits, targets, temperature)
        # The weights are those that sampled, so this is 1 and needs no clipping. Its gradient is the policy's.
        ratio = (now - now.detach()).exp() * scored
        total = -(advantages * ratio).sum()
        if self.beta:
            gap = before - now
            divergence = ((gap.expm1() - gap) * ratio).sum()
            total = total + self.beta * divergence
            metrics = {**metrics, "kl": divergence}
        return self._with_auxiliary(model, Loss(total, count, metrics), logits.auxiliary)

    def _roll_out(self, model: nn.Module, batch: Any, compiled: bool) -> tuple[Tensor, Tensor, Tensor, Any]:
        """Inputs, targets, each row's advantage, and the metrics."""
        asked = batch["questions"]
        drawn = self.sample(model, asked)
        rollouts: list[Rollout] = []
        values: dict[str, list[float]] = {}
        for index, (prompt, query) in enumerate(asked):
            group = drawn[index * self.group : (index + 1) * self.group]
            rewards = self._judge(query, group, values)
            mean = statistics.mean(rewards)  # exact, so that equal rewards have no advantage at all
            spread = statistics.stdev(rewards) if self.group > 1 else 0.0
            values.setdefault("reward_std", []).append(spread)
            for each, reward in zip(group, rewards, strict=True):
                written = each.ids if each.end is None else [*each.ids, each.end]
                rollouts.append(Rollout(prompt.ids, written, (reward - mean) / (spread + LEAST_SPREAD)))
        values["length"] = [len(each.written) for each in rollouts]
        values["truncated"] = [each.end is None for each in drawn]
        metrics = {
            name: torch.tensor([sum(each), len(each)], dtype=torch.float64).unbind()
            for name, each in values.items()
        }
        if not (self.beta or self._auxiliary or compiled):
            # The others have no gradient. One stays, since the optimizer and the other ranks expect a pass.
            rollouts = [each for each in rollouts if each.advantage] or rollouts[:1]
        inputs, targets, advantages = as_rows(rollouts)
        if compiled:
            length = self._info["longest"][0] + self.tokens - 1
            length = min(length, generation.limit_of(model, None) or length)
            inputs, targets = padded(0, length, inputs, 0), padded(0, length, targets, PADDING)
        weight = next(model.parameters())
        advantages = advantages.to(torch.promote_types(weight.dtype, torch.float32))
        moved = [each.to(weight.device, non_blocking=True) for each in (inputs, targets, advantages)]
        return moved[0], remember(moved[1], targets), moved[2], metrics

    def sample(self, model: nn.Module, asked: list[tuple[Prompt, Query]]) -> list[Completion]:
        """Each prompt's group in turn. Its draws do not depend on its neighbours, and are alike in each evaluation."""
        if self._trainer is None:
            raise InputError("task=grpo is seeded by its run. Call it through a Trainer.")
        state = self._trainer.state
        position = self._trainer.settings.seed, (state.epoch, state.step) if torch.is_grad_enabled() else None
        prompts = [
            each for prompt, query in asked for each in prompt.repeated(self.group, (position, query.number))
        ]
        with in_eval_mode(model), in_step(model):
            return generation.complete_all(
                model, self._tokenizer, prompts, tokens=self.tokens, temperature=self.temperature
            )

    def _judge(self, query: Query, group: list[Completion], values: dict[str, list[float]]) -> list[float]:
        """Each completion's reward. It is added to `values` too, as are its parts."""
        rewards = []
        for completion in group:
            parts = self._rewards(completion.text, query.record or {}, query.place)
            rewards.append(
                sum(weight * part for weight, part in zip(self.weights, parts.values(), strict=True))
            )
            values.setdefault("reward", []).append(rewards[-1])
            for name, part in parts.items() if len(parts) > 1 else ():
                values.setdefault(f"rewards/{name}", []).append(part)
        # The batch's first group, which rank 0 has on any number of ranks.
        is_first = len(values["reward"]) == self.group
        if torch.is_grad_enabled() and is_first and self._trainer and not self._trainer.place.start:
            shown = (f"reward {reward:g}: {each.text}" for reward, each in zip(rewards, group, strict=True))
            self._shown = "\n\n".join([query.messages[-1]["content"], *shown])
        return rewards

    def after_step(self, trainer: Trainer) -> None:
        if trainer.due(self.show_every):
            trainer.log({"completions": self._shown})
        self._shown = ""


def as_rows(rollouts: list[Rollout]) -> tuple[Tensor, Tensor, Tensor]:
    """Padded on the right, with targets for what was written."""
    inputs = [torch.tensor((prompt + written)[:-1]) for prompt, written, _ in rollouts]
    targets = [torch.tensor([PADDING] * (len(prompt) - 1) + written) for prompt, written, _ in rollouts]
    advantages = torch.tensor([[each.advantage] for each in rollouts], dtype=torch.float64)
    return pad_sequence(inputs, True), pad_sequence(targets, True, PADDING), advantages
