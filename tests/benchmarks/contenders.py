"""The loops that Onward is compared with: `contenders.py NAME WORKLOAD LOG_EVERY`. Each runs until it is killed."""

import itertools
import sys

import torch
import workloads
from torch.utils.data import DataLoader
from workloads import BATCH, DEVICE


def parts(name, **options):
    model = workloads.model(name).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, **options)
    return model, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10**6)


def loader(name):
    return DataLoader(workloads.dataset(name), BATCH[name], shuffle=True)


def forever(batches):
    return itertools.chain.from_iterable(itertools.repeat(batches))


def loop(batches, model, optimizer, scheduler, **clipping):
    for batch in batches:
        workloads.loss(model, batch if DEVICE == "cpu" else [part.to(DEVICE) for part in batch]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, **clipping)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()


def plain(name, every):
    loop(forever(loader(name)), *parts(name))


def tuned(name, every):
    data = workloads.dataset(name)
    rows = (each for _ in itertools.count() for each in torch.randperm(len(data)).split(BATCH[name]))
    loop((data[each] for each in rows), *parts(name, fused=True), foreach=True)


def lightning(name, every):
    import lightning
    from lightning.pytorch.callbacks import LearningRateMonitor
    from lightning.pytorch.loggers import MLFlowLogger

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.optimizer, self.scheduler = parts(name)

        def training_step(self, batch, index):
            self.log("train/loss", loss := workloads.loss(self.model, batch))
            return loss

        def configure_optimizers(self):
            return [self.optimizer], [{"scheduler": self.scheduler, "interval": "step"}]

    lightning.Trainer(
        max_epochs=-1,
        devices=1,
        gradient_clip_val=1.0,
        log_every_n_steps=every,
        logger=MLFlowLogger(tracking_uri="sqlite:///mlflow.db"),
        callbacks=[LearningRateMonitor("step")],
        enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(Module(), loader(name))


def accelerate(name, every):
    from accelerate import Accelerator

    accelerator = Accelerator(log_with="mlflow")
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
    globals()[sys.argv[1]](sys.argv[2], int(sys.argv[3]))
