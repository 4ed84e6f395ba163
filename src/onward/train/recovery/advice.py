"""What to do after a run has diverged: the checkpoint to go back to, and the command."""

import shlex
from itertools import count

from onward.config.schema import Settings
from onward.run.checkpoints import Checkpoint
from onward.run.directory import Run

_LOWER = 0.1


def _rates(settings: Settings, factor: float) -> list[str]:
    own = {f"components.{name}.lr": each.lr for name, each in settings.components.items() if each.lr}
    return [f"{key}={rate * factor:.3g}" for key, rate in {"lr": settings.lr, **own}.items()]


def _is_script(run: Run) -> bool:
    return "model" not in run.config()


def _free_folder(run: Run) -> Run:
    """Beside the run, or beside its sweep, which would count it among its own."""
    path = run.path
    stem = f"{path.parent}_{path.name}" if run.read().sweep else str(path)
    folders = (Run(f"{stem}_lower{number if number > 1 else ''}") for number in count(1))
    return next(each for each in folders if not each.path.exists())


def last_sound(run: Run, sound_step: int | None) -> Checkpoint | None:
    """`sound_step` is the last whose weights gave a sound loss."""
    sound = [each for each in run.checkpoints.all() if sound_step is not None and each.step <= sound_step]
    return sound[-1] if sound else None


def after_divergence(run: Run, settings: Settings, sound: Checkpoint | None, warmup: float) -> str:
    """`warmup` is in updates."""
    if sound is None:
        return "No checkpoint is from before the trouble, so start again, with a lower lr or spikes.action=rollback."
    step = sound.step
    # The rate is known to be sound only as far as the warm-up had taken it.
    rates = _rates(settings, _LOWER * min(1, (step + 1) / max(1, warmup)))
    if _is_script(run):
        return (
            f"Checkpoint {sound.path.name} is sound. Start again in another run.dir, with {', '.join(rates)} "
            f"and init.path={sound.path}."
        )
    words = [
        "onward",
        "resume",
        str(run),
        "--fork",
        str(_free_folder(run)),
        "--checkpoint",
        str(step),
        *rates,
    ]
    return f"Checkpoint {sound.path.name} is sound. Go on from it at a lower rate: `{shlex.join(words)}`"


def after_last_rollback(run: Run, settings: Settings) -> str:
    words = [*_rates(settings, _LOWER), f"spikes.rollbacks={settings.spikes.rollbacks + 3}"]
    if _is_script(run):
        return f"Start again in another run.dir, with {words[0]} and init.path={run}."
    return f"Go on at a lower rate: `{shlex.join(['onward', 'resume', str(run), *words])}`"
