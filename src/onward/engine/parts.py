"""Builds the parts of the loop from the user's objects, and moves their state to and from a checkpoint."""

import logging
import math
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from torch import nn

from onward.engine import fingerprints, modules, saving, weights
from onward.engine.api import is_stream
from onward.engine.batches import Loading, MapBatches
from onward.engine.components import Components
from onward.engine.console import Console
from onward.engine.devices import Device
from onward.engine.evaluation import Evaluation
from onward.engine.events import Events
from onward.engine.order import Order
from onward.engine.parallel import Parallel
from onward.engine.progress import Progress
from onward.engine.ranks import Ranks
from onward.engine.recorder import Recorder
from onward.engine.reports import Reports, Scores
from onward.engine.stored import Stored
from onward.engine.streams import StreamBatches, is_stateful
from onward.engine.update import Update
from onward.errors import InputError, abridge
from onward.settings.schema import Settings

if TYPE_CHECKING:
    from onward.engine.trainer import Trainer

log = logging.getLogger(__name__)


@dataclass
class Agenda:
    """Where the loop stands between two updates, so that a pause may fall anywhere among these."""

    owed: list[str] = field(default_factory=list)  # of `eval`, `epoch` and `save`, in order
    epoch_open: bool = False
    drops: int = 0  # in a row
    stop_reason: str | None = None


class Parts:
    def __init__(self, trainer: "Trainer", device: Device, ranks: Ranks, stored: Stored | None) -> None:
        model, data, task, settings = trainer.model, trainer.data, trainer.task, trainer.settings
        self._trainer, self._stored, self.device, self.ranks = trainer, stored, device, ranks
        saved = stored.decode(stored.tree()["loop"]) if stored else None
        self._chosen_micro = _micro_batch_size(settings, ranks.size, saved)
        loading = Loading(
            "train",
            settings.seed,
            settings.batch_size,
            self._chosen_micro,
            ranks.rank,
            ranks.size,
            settings.workers,
            device.kind == "cuda",
            settings.drop_last,
            data.collate,
        )
        self.batches: MapBatches | StreamBatches
        if is_stream(data.train):
            self.batches = StreamBatches(data.train, loading, ranks)
        else:
            epoch = saved["progress"]["state"]["epoch"] if saved else 0
            order = Order(len(data.train), settings.seed, arrange=data.order, epoch=epoch)
            self.batches = MapBatches(data.train, loading, order)
        self.progress = Progress(
            trainer.state, settings.duration, settings.batch_size, self.batches.epoch_length
        )
        if saved:  # the components count their updates by it
            self.progress.load_state_dict(saved["progress"])
        self.parallel = Parallel(model, task, settings, device, ranks)
        model.train()
        if isinstance(task, nn.Module):
            _place_task(task, model, device)
        self.components = Components(model, settings, self.progress)
        self.update = Update(self.parallel, self.components, self.progress, settings, device, ranks)
        self.events = Events(trainer, trainer.hooks, task, settings.seed, device)
        self.evaluation = Evaluation(
            model, data, self.parallel, self.events, loading, settings.eval.batches, device, ranks
        )
        self.recorder = Recorder(trainer.state, self.events)
        self.console = Console(
            show_perplexity=getattr(task, "perplexity", False) is True, attended=ranks.rank == 0
        )
        self.reports = Reports(self.progress, self.components, self.recorder, self.console, device)
        self.scores = Scores(settings.eval, settings.checkpoint.keep_best)
        self.agenda = Agenda(["eval"] if settings.eval.at_start and self.evaluation.sets else [])
        tokenizer: Any = data.info.get("tokenizer")
        self.tokenizer: str | None = tokenizer.to_json() if hasattr(tokenizer, "to_json") else None
        self._fingerprint: dict[str, str] = {}
        for name, dataset in {"train": data.train, **self.evaluation.sets}.items() if ranks.rank == 0 else ():
            self._fingerprint.update(fingerprints.take(dataset, name))
        self._small = {
            "scale": self.update.scale,
            "recorder": self.recorder,
            "reports": self.reports,
            "scores": self.scores,
        }

    def start_afresh(self) -> None:
        init, model = self._trainer.settings.init, self._trainer.model
        if init.path is not None:
            weights.initialise(model, init.path, init.strict, self.tokenizer)
        self._check_filled()

    def _check_filled(self) -> None:
        model = self._trainer.model
        tensors = [*model.named_parameters(), *model.named_buffers()] if self.parallel.was_meta else []
        if empty := [name for name, tensor in tensors if modules.local(tensor).isnan().any()]:
            raise InputError(
                f"The model was built on the meta device, and nothing filled {abridge(empty)}. "
                "Give their modules a reset_parameters method, or set init.path."
            )

    def check_data(self) -> None:
        assert self._stored is not None
        before = self._stored.decode(self._stored.tree()["loop"]["fingerprint"])
        if changes := fingerprints.changes(before, self._fingerprint):
            raise InputError(
                f"The data has changed since the checkpoint: {abridge(changes, 3)}. Restore it, or name the new "
                "data with `onward resume RUN data.<key>=...`, or start a new run from this one with init.path."
            )

    def restore_model(self) -> None:
        assert self._stored is not None
        own = self._own_rank()
        report = weights.load(self._trainer.model, weights.of_checkpoint(self._stored))
        # A buffer may have grown since the model was built.
        buffers = self._stored.decode(self._stored.tree(own)["buffers"], rank=own)
        report.reshaped[:] = [entry for entry in report.reshaped if entry.split()[0] not in buffers]
        if problems := report.problems():
            raise InputError(
                f"The checkpoint does not fit the model ({problems}). Use the model that was trained."
            )
        self.parallel.buffers.restore({key: value.to(self.device.torch) for key, value in buffers.items()})
        self._check_filled()

    def restore_training(self) -> None:
        assert self._stored is not None
        stored, tree = self._stored, self._stored.tree()
        saved = stored.decode(tree["loop"])
        for name, part in self._small.items():
            part.load_state_dict(saved[name])  # type: ignore[attr-defined]
        self.agenda = Agenda(**saved["agenda"])
        if isinstance(self.batches, StreamBatches):
            own = self._own_rank()
            self.batches.load_state_dict(stored.decode(stored.tree(own)["stream"], rank=own))
        self.components.load_state_dict(
            stored.decode(tree["components"], self._optimizer_layout(tree["components"]))
        )

    def _optimizer_layout(self, node: Any) -> Any:
        """A tree like the saved components', with each parameter in the place of its optimizer state."""
        named = self.components.named
        return {
            "parts": {
                name: {
                    "optimizers": [
                        {"parameters": {key: _Everywhere(named.get(key)) for key in each["parameters"]}}
                        for each in part["optimizers"]
                    ]
                }
                for name, part in node["parts"].items()
            }
        }

    def restore_hooks(self) -> None:
        assert self._stored is not None
        stored = self._stored
        for name, holder in self.events.stateful().items():
            rank = 0 if name == self.events.supplier != "task" else self._own_rank()
            if name in stored.tree(rank)["holders"]:
                like = holder.state_dict() if self.parallel.sharded else None
                holder.load_state_dict(stored.decode(stored.tree(rank)["holders"][name], like, rank))
            else:
                log.warning(f"The checkpoint has no state for {name}, so it starts afresh.")
        self._stored = None

    def _own_rank(self) -> int:
        """Whose per-rank state to take. On another number of ranks, all take rank 0's."""
        assert self._stored is not None
        return self.ranks.rank if self._stored.checkpoint.ranks == self.ranks.size else 0

    def position(self) -> dict[str, Any]:
        """Where the data stands, to come back to with `seek`."""
        return {
            "progress": self.progress.state_dict(),
            "agenda": asdict(self.agenda),
        }

    def seek(self, position: dict[str, Any]) -> None:
        self.batches.close()
        self.progress.load_state_dict(position["progress"])
        self.agenda = Agenda(**position["agenda"])
        if isinstance(self.batches, StreamBatches):
            self.batches.load_state_dict(position["stream"])

    def contents(self) -> saving.Contents:
        """This rank's part of a checkpoint. What all ranks share, rank 0 writes, unless it is sharded."""
        trainer, shares = self._trainer, self.ranks.rank == 0 or self.parallel.sharded
        holders = {
            n: h
            for n, h in self.events.stateful().items()
            if shares or n != self.events.supplier or n == "task"
        }
        state: dict[str, Any] = {
            "holders": {name: holder.state_dict() for name, holder in holders.items()},
            "buffers": self.parallel.buffers.live(),
            "stream": self.batches.state_dict(),
        }
        if shares:
            state["components"] = self.components.state_dict()
            state["eval_weights"] = {
                modules.plain(key): each for key, each in self.events.eval_weights().items()
            }
            state["ties"] = modules.ties(trainer.model)
            state["loop"] = {
                **{name: part.state_dict() for name, part in self._small.items()},  # type: ignore[attr-defined]
                "progress": self.progress.state_dict(),
                "agenda": asdict(self.agenda),
                "micro_batch_size": self._chosen_micro if trainer.settings.micro_batch_size is None else None,
                "fingerprint": self._fingerprint,
                "info": {name: value for name, value in trainer.data.info.items() if _is_numeric(value)},
            }
        return saving.encode(
            modules.weights(trainer.model) if shares else {}, state, self.ranks.rank, self.parallel.sharded
        )

    def check_storable(self) -> None:
        """Refuse now what would otherwise fail at the first preemption."""
        self.contents()
        train = self._trainer.data.train
        if is_stream(train) and is_stateful(train):
            saving.encode({}, {"stream": train.state_dict()}, 0, False)


class _Everywhere(dict[str, Any]):
    """A mapping that has the same value under every key."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def get(self, key: str, default: Any = None) -> Any:
        return self._value


def _is_numeric(value: Any) -> bool:
    """Text is left out of a checkpoint's `info`, since it may come from the environment."""
    return all(map(_is_numeric, value)) if isinstance(value, list | tuple) else isinstance(value, int | float)


def _micro_batch_size(settings: Settings, ranks: int, saved: dict[str, Any] | None) -> int:
    if settings.micro_batch_size is not None:
        return settings.micro_batch_size
    even = math.ceil(settings.batch_size / ranks)
    if not saved or not saved["micro_batch_size"] or saved["progress"]["batch_size"] != settings.batch_size:
        return even
    kept: int = saved["micro_batch_size"]
    if math.ceil(settings.batch_size / kept) < ranks and even < kept:
        log.warning(
            f"Micro-batches of {kept} would leave some of the {ranks} ranks idle, so the batch is split again, "
            f"into {even}. Random draws differ from here on; set micro_batch_size={kept} to keep them."
        )
        return even
    return kept


def _place_task(task: nn.Module, model: nn.Module, device: Device) -> None:
    shared = {id(each) for each in model.parameters()}
    if idle := [
        name for name, each in task.named_parameters() if each.requires_grad and id(each) not in shared
    ]:
        log.warning(
            f"The task's own parameters are not trained: {abridge(idle)}. Move them into the model to be."
        )
    task.to(device.torch)
    if device.precision == "fp64":
        task.double()
