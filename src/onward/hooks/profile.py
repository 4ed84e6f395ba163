"""A torch.profiler window, saved under media/."""

import logging
from typing import Any

from torch.profiler import ProfilerActivity, profile

from onward import Hook, Trainer
from onward.recipes.checks import whole

log = logging.getLogger(__name__)


class Profile(Hook):
    """Profiles `updates` updates, once, when the span `after` has passed. Each rank writes its own files."""

    self_contained = True

    def __init__(self, after: int | str | None = 5, updates: int = 3) -> None:
        self.after = after
        self.updates = whole("hooks.profile.updates", updates)
        self.left: int | None = self.updates if after == 0 else None  # None until the window opens
        self._profiler: profile | None = None

    def before_step(self, trainer: Trainer) -> None:
        if self.left and self._profiler is None:
            gpu = [ProfilerActivity.CUDA] if trainer.device.type == "cuda" else []
            self._profiler = profile(
                activities=[ProfilerActivity.CPU, *gpu], record_shapes=True, acc_events=True
            )
            self._profiler.start()

    def after_step(self, trainer: Trainer) -> None:
        if self.left is None:
            self.left = self.updates if trainer.due(self.after) else None
        elif self.left:
            self.left -= 1
            if not self.left:
                self._write(trainer)

    def on_pause(self, trainer: Trainer, signal: int) -> None:
        self._write(trainer)

    def after_fit(self, trainer: Trainer) -> None:
        if self.after is not None and self.left in (None, self.updates):
            log.warning("The run ended before its profile began. Lower hooks.profile.after=%s.", self.after)
        self._write(trainer)

    def _write(self, trainer: Trainer) -> None:
        profiler = self._profiler
        self._profiler = None
        if profiler is None:
            return
        profiler.stop()
        folder = trainer.run_dir / "media"
        folder.mkdir(exist_ok=True)
        name = f"profile_step_{trainer.state.step:08d}_rank_{trainer.rank}"
        # The mirror skips hidden names, so it never uploads half a file.
        partial = folder / f".{name}"
        profiler.export_chrome_trace(str(partial))
        partial.replace(folder / f"{name}.json")
        cost = "self_device_time_total" if trainer.device.type == "cuda" else "self_cpu_time_total"
        partial.write_text(profiler.key_averages().table(sort_by=cost, row_limit=30), encoding="utf-8")
        partial.replace(folder / f"{name}.txt")
        log.info("Profile: %s, with a trace beside it.", folder / f"{name}.txt")

    def state_dict(self) -> dict[str, Any]:
        return {"left": self.left}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.left = state["left"]
