"""Text from a language model as it trains."""

from onward import Hook, InputError, Trainer
from onward.recipes.checks import number, whole
from onward.recipes.generation import show
from onward.recipes.tokenizers import from_info


class Samples(Hook):
    """Logs a continuation of `prompt` as `sample`."""

    self_contained = True

    def __init__(
        self,
        every: int | str | None = "25%",
        prompt: str = "",
        tokens: int = 200,
        temperature: float = 0.8,
        top_k: int | None = None,
    ) -> None:
        self.every = every
        self.prompt = "" if prompt is None else str(prompt)
        self.tokens = whole("hooks.samples.tokens", tokens)
        self.temperature = number("hooks.samples.temperature", temperature)
        self.top_k = None if top_k is None else whole("hooks.samples.top_k", top_k)

    def before_fit(self, trainer: Trainer) -> None:
        if (tokenizer := trainer.data.info.get("tokenizer")) is None:
            raise InputError("The samples hook needs data with a tokenizer, such as data=text. Leave it out.")
        self._tokenizer = from_info(tokenizer)
        self._tokenizer.encode(self.prompt)  # A prompt that it cannot read is refused now, not hours in.

    def after_step(self, trainer: Trainer) -> None:
        if not trainer.due(self.every):
            return
        with trainer.evaluating():
            text = show(
                trainer.model,
                self._tokenizer,
                trainer.data.info,
                self.prompt,
                tokens=self.tokens,
                temperature=self.temperature,
                top_k=self.top_k,
            )
        trainer.log({"sample": text})
