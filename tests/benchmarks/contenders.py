"""The loops that Onward is compared with: `contenders.py NAME WORKLOAD LOG_EVERY [STRATEGY]`.

Each runs until it is killed. With a strategy, `ddp` or `fsdp`, it is one of several ranks.
"""

import itertools
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import workloads
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from workloads import BATCH, DEVICE

RANK = int(os.environ.get("RANK", 0))
RANKS = int(os.environ.get("WORLD_SIZE", 1))


def join():
    """The ranks meet in a file, since torch's own store would listen on every interface."""
    torch.manual_seed(0)
    if DEVICE == "cuda":
        torch.cuda.set_device(RANK)
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    dist.init_process_group(backend, Path("store").resolve().as_uri(), rank=RANK, world_size=RANKS)


def shard(model):
    """The blocks that Onward shards by default, and then the rest."""
    from torch.distributed.fsdp import fully_shard

    for module in list(model.modules()):
        if isinstance(module, workloads.Block):
            fully_shard(module)
    return fully_shard(model)


def optimizing(model, **options):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, **options)
    return optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10**6)


def parts(name, strategy=None, **options):
    model = workloads.model(name).to(DEVICE)
    if strategy:
        model = {"ddp": DistributedDataParallel, "fsdp": shard}[strategy](model)
    return model, *optimizing(model, **options)


def loader(name, split=False):
    """This rank's batches if `split`. The peers split a loader themselves."""
    data = workloads.dataset(name)
    order = {"sampler": DistributedSampler(data)} if split else {"shuffle": True}
    return DataLoader(data, BATCH[name] // RANKS, num_workers=int(isinstance(data, workloads.Slow)), **order)


def forever(batches):
    for epoch in itertools.count():
        if isinstance(batches.sampler, DistributedSampler):
            batches.sampler.set_epoch(epoch)
        yield from batches


def loop(batches, model, optimizer, scheduler, **clipping):
    for batch in batches:
        workloads.loss(model, batch if DEVICE == "cpu" else [part.to(DEVICE) for part in batch]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, **clipping)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()


def plain(name, every, strategy=None):
    loop(forever(loader(name, split=RANKS > 1)), *parts(name, strategy))


def tuned(name, every, strategy=None):
    data = workloads.dataset(name)
    rows = (each for _ in itertools.count() for each in torch.randperm(len(data)).split(BATCH[name]))
    if RANKS > 1:
        rows = (each[RANK::RANKS] for each in rows)
    loop((data[each] for each in rows), *parts(name, strategy, fused=True), foreach=True)


def lightning(name, every, strategy=None):
    import lightning
    from lightning.pytorch.callbacks import LearningRateMonitor
    from lightning.pytorch.loggers import MLFlowLogger
    from lightning.pytorch.strategies import ModelParallelStrategy

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = workloads.model(name)

        def configure_model(self):
            if strategy == "fsdp":
                shard(self.model)

        def training_step(self, batch, index):
            self.log("train/loss", loss := workloads.loss(self.model, batch))
            return loss

        def configure_optimizers(self):
            optimizer, scheduler = optimizing(self.model)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    for rank in range(RANKS):  # in turn, since ranks that create the store together break it
        if rank == RANK:
            logger = MLFlowLogger(tracking_uri="sqlite:///mlflow.db")
        if RANKS > 1:
            dist.barrier()
    # Its strategy of the name fsdp is the older FSDP, and for GPUs only.
    sharding = ModelParallelStrategy(data_parallel_size=RANKS, tensor_parallel_size=1)
    lightning.Trainer(
        max_epochs=-1,
        devices=RANKS,
        strategy=sharding if strategy == "fsdp" else strategy or "auto",
        gradient_clip_val=1.0,
        log_every_n_steps=every,
        logger=logger,
        callbacks=[LearningRateMonitor("step")],
        enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(Module(), loader(name))


def accelerate(name, every, strategy=None):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=DEVICE == "cpu", log_with="mlflow")
    accelerator.init_trackers("bench")
    model, optimizer, scheduler, batches = accelerator.prepare(*parts(name), loader(name))
    for step, batch in enumerate(forever(batches), 1):
        accelerator.backward(loss := workloads.loss(model, batch))
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if step % every == 0:
            accelerator.log({"train/loss": loss.item(), "lr": scheduler.get_last_lr()[0]}, step=step)


if __name__ == "__main__":
    if RANKS > 1:
        join()
    globals()[sys.argv[1]](sys.argv[2], int(sys.argv[3]), *sys.argv[4:])
