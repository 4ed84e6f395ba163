"""What a person sees of a run: plain lines in a log, and a progress bar on a terminal."""

import logging
import math
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from onward import capture, terminal

log = logging.getLogger(__name__)

_REFRESH_SECONDS = 0.1
_UNATTENDED_SECONDS = 10


def seconds(amount: float) -> str:
    if amount < 1:
        return f"{amount * 1000:.3g}ms" if amount >= 1e-5 else "0ms"
    if amount < 60:
        return f"{amount:.1f}s"
    minutes, rest = divmod(round(amount), 60)
    return f"{minutes}m{rest:02d}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02d}m"


def number(value: float) -> str:
    return f"{value:.2e}" if 0 < abs(value) < 1e-3 else f"{value:.4f}"


def rate(amount: float) -> str:
    if 0 < amount < 1:
        return f"{amount:.{1 - math.floor(math.log10(amount))}f}"
    return f"{amount:.1f}" if amount < 100 else f"{amount:.0f}"


def perplexity(loss: float) -> str:
    return "inf" if loss > 700 else f"{math.exp(loss):.4g}"


def count(amount: float | None) -> str:
    return "?" if amount is None or math.isinf(amount) else str(int(amount))


class Console:
    """Owns the progress bar, and the wording of each line."""

    def __init__(self, *, show_perplexity: bool, attended: bool) -> None:
        self._perplexity = show_perplexity
        self._attended = attended and sys.stdout.isatty()
        self._live: Any = None
        self._taps = ExitStack()
        self._drawn = self._printed = 0.0
        self._detail = ""

    def _loss(self, name: str, loss: float) -> str:
        return f"{name} {number(loss)}" + (f" | ppl {perplexity(loss)}" if self._perplexity else "")

    def training(self, step: int, total: float, metrics: Mapping[str, float], eta: float) -> None:
        parts = [self._loss("loss", metrics["train/loss"]), f"grad norm {metrics['train/grad_norm']:.3g}"]
        rates = {name: value for name, value in metrics.items() if name.startswith("lr/")}
        parts += [f"{name if len(rates) > 1 else 'lr'} {value:.2e}" for name, value in rates.items()]
        if "train/tokens" in metrics:
            parts.append(f"{metrics['train/tokens']:,.0f} tokens")
        if "speed/step_time" in metrics:
            parts += [
                f"step time {seconds(metrics['speed/step_time'])} (data {seconds(metrics['speed/data_time'])})",
                f"peak memory {metrics['system/peak_memory_mb']:.0f} MB",
                f"{rate(metrics['speed/samples_per_second'])} samples/s "
                f"(overall {rate(metrics['speed/samples_per_second_overall'])})",
            ]
            if "speed/tokens_per_second" in metrics:
                parts.append(f"{rate(metrics['speed/tokens_per_second'])} tokens/s")
            if "speed/mfu" in metrics:
                parts.append(f"MFU {metrics['speed/mfu']:.1%}")
            parts.append(f"ETA {seconds(eta) if math.isfinite(eta) else '?'}")
        self._detail = " | ".join(parts)
        log.info(
            f"step {step}/{count(total)} | {self._detail}",
            extra={"file_only": True} if self._attended else None,
        )

    def evaluated(self, step: int, metrics: Mapping[str, float], took: float) -> None:
        others = [f"{name} {number(value)}" for name, value in metrics.items() if name != "val/loss"]
        loss = [self._loss("val/loss", metrics["val/loss"])] if "val/loss" in metrics else []
        log.info(" | ".join([f"evaluation at step {step}", *loss, *others, seconds(took)]))

    def epoch(self, epoch: int, loss: float, took: float) -> None:
        log.info(f"epoch {epoch} | {self._loss('mean loss', loss)} | {seconds(took)}")

    def tested(self, step: int, metrics: Mapping[str, float]) -> None:
        parts = [f"{name} {number(value)}" for name, value in metrics.items()]
        log.info(" | ".join([f"test of the checkpoint of step {step}", *parts]))

    def evaluating(self, name: str, done: int, total: int | None) -> None:
        self._progress(f"evaluating {name}", done, total)

    def predicting(self, name: str, done: int, total: int | None) -> None:
        self._progress(f"predicting {name}", done, total)

    def _progress(self, label: str, done: int, total: int | None) -> None:
        now = time.monotonic()
        if self._attended:
            self.bar(label, done, total or math.inf)
        elif done == 1 or now - self._printed > _UNATTENDED_SECONDS:
            self._printed = now
            log.info(f"{label}: batch {done}/{count(total)}")

    def wants_bar(self) -> bool:
        return self._attended and time.monotonic() - self._drawn > _REFRESH_SECONDS

    def bar(self, label: str, done: int, total: float) -> None:
        if not self.wants_bar():
            return
        from rich.console import Group
        from rich.live import Live
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        row = Table.grid(padding=(0, 1))
        bar = ProgressBar(total if math.isfinite(total) else None, done, width=40)
        row.add_row(Text(terminal.printable(label)), bar, Text(f"{done}/{count(total)}"))
        try:
            with capture.uncopied():
                if self._live is None:
                    self._live = Live(auto_refresh=False, transient=True, redirect_stderr=sys.stderr.isatty())
                    self._live.start()
                    self._taps.enter_context(capture.tapping())  # rich has put its own streams in place
                    # A second Ctrl-C or a kill would leave it hidden.
                    self._live.console.show_cursor(True)
                self._live.update(Group(row, Text(self._detail, style="dim")), refresh=True)
        except OSError:  # the terminal hung up, and the run must still save
            self._attended = False
        self._drawn = time.monotonic()

    def close(self) -> None:
        live = self._live
        self._live = None
        if live is not None:
            self._taps.close()
            try:
                with capture.uncopied():
                    live.stop()
            except OSError:
                log.debug("The terminal hung up.")
