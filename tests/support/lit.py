"""Lightning modules in the styles of public projects, and Lightning's own Trainer on them."""

import json
import sys

import lightning.pytorch as pl
import torch
import torchmetrics
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC, MulticlassF1Score


def samples(count, seed):
    inputs = torch.randn(count, 5, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, (inputs[:, :3] + inputs[:, 2:]).argmax(1))


def network():
    with torch.random.fork_rng():
        torch.manual_seed(1)
        return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3))


class Samples(pl.LightningDataModule):
    """An epoch has five batches and a half."""

    def __init__(self, batch_size=4, train=22, val=10, shuffle=False, sets=1):
        super().__init__()
        self.save_hyperparameters()

    def setup(self, stage):
        assert self.trainer.world_size >= 1
        self.train = samples(self.hparams.train, 0)

    def train_dataloader(self):
        if self.trainer.world_size > 1 and not self.hparams.shuffle:  # or Lightning would shuffle after all
            in_order = DistributedSampler(self.train, shuffle=False)
            return DataLoader(self.train, self.hparams.batch_size, sampler=in_order)
        return DataLoader(self.train, self.hparams.batch_size, shuffle=self.hparams.shuffle)

    def val_dataloader(self):
        return [DataLoader(samples(self.hparams.val, 1 + n), 3 + n) for n in range(self.hparams.sets)]

    def test_dataloader(self):
        return DataLoader(samples(6, 9), 4)


class Template(pl.LightningModule):
    """Metric objects, a best score so far, and names with slashes."""

    def __init__(self, lr=0.05, schedule="none", frequency=1, dropout=0.0):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net = network()
        self.dropout = nn.Dropout(dropout)
        self.train_acc, self.val_acc, self.test_acc = (MulticlassAccuracy(3, average="micro") for _ in "abc")
        self.train_loss, self.val_loss = torchmetrics.MeanMetric(), torchmetrics.MeanMetric()
        self.val_acc_best = torchmetrics.MaxMetric()

    def forward(self, x):
        return self.net(self.dropout(x))

    def on_train_start(self):
        self.val_acc_best.reset()

    def model_step(self, batch):
        logits = self(batch[0])
        return nn.functional.cross_entropy(logits, batch[1]), logits.argmax(1), batch[1]

    def training_step(self, batch, batch_idx):
        loss, predictions, labels = self.model_step(batch)
        self.train_loss(loss, len(labels))
        self.train_acc(predictions, labels)
        self.log("train/loss", self.train_loss, on_step=False, on_epoch=True, prog_bar=True)
        self.log("train/acc", self.train_acc, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        loss, predictions, labels = self.model_step(batch)
        self.val_loss(loss, len(labels))
        self.val_acc(predictions, labels)
        self.log("val/loss", self.val_loss)
        self.log("val/acc", self.val_acc)

    def on_validation_epoch_end(self):
        self.val_acc_best(self.val_acc.compute())
        self.log("val/acc_best", self.val_acc_best.compute(), sync_dist=True)

    def test_step(self, batch, batch_idx):
        _, predictions, labels = self.model_step(batch)
        self.test_acc(predictions, labels)
        self.log("test/acc", self.test_acc)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.hparams.lr, momentum=0.9, weight_decay=0.01)
        schedule = self.hparams.schedule
        often = {"frequency": self.hparams.frequency}
        if schedule == "epoch":
            return [optimizer], [lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)]
        if schedule == "step":
            cycle = lr_scheduler.OneCycleLR(optimizer, 0.2, self.trainer.estimated_stepping_batches)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": cycle, "interval": "step"}}
        if schedule == "two":
            warm = lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
            decay = lr_scheduler.ExponentialLR(optimizer, 0.5)
            return [optimizer], [
                {"scheduler": warm, "interval": "step", **often},
                {"scheduler": decay, **often},
            ]
        # No score improves by nine tenths, so the rate does fall.
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.9)
        if schedule == "plateau":
            config = {"scheduler": plateau, "monitor": "val/loss", **often}
            return ({"optimizer": optimizer, "lr_scheduler": config},)
        if schedule == "monitor":
            return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "train/loss"}
        return optimizer


class Gatherer(pl.LightningModule):
    """Plain tensors, a collection of metrics, a list of outputs, an average of the weights, and a counter."""

    def __init__(self):
        super().__init__()
        self.net = network()
        self.average = network().requires_grad_(False)
        self.offset = nn.Parameter(torch.ones(3))  # in no optimizer
        both = {"f1": MulticlassF1Score(3), "acc": MulticlassAccuracy(3), "auc": MulticlassAUROC(3)}
        self.metrics = torchmetrics.MetricCollection(both, prefix="val_")
        self.train_metrics = self.metrics.clone(prefix="train_")
        self.outputs = []
        self.scale = 1.0

    def on_train_epoch_start(self):
        self.scale *= 0.9

    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0]) * self.offset
        loss = self.scale * nn.functional.cross_entropy(logits, batch[1])
        self.log("train_loss", loss, on_epoch=True, sync_dist=True)
        self.log_dict(
            {"index": float(batch_idx), "count": float(self.global_step + 100 * self.current_epoch)}
        )
        self.log("seen", float(len(logits)), on_step=False, on_epoch=True, reduce_fx="sum", sync_dist=True)
        self.log("largest", logits.max(), on_step=False, on_epoch=True, reduce_fx=torch.max, sync_dist=True)
        self.train_metrics.update(logits.detach(), batch[1])
        self.log_dict(self.train_metrics, on_step=False, on_epoch=True)
        self.outputs.append(logits.sum())
        return {"loss": loss, "logits": logits.detach()}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        assert len(outputs["logits"]) == len(batch[0])
        with torch.no_grad():
            for kept, each in zip(self.average.parameters(), self.net.parameters(), strict=True):
                kept.lerp_(each, 0.1)

    def on_train_epoch_end(self):
        self.log("total", self.all_gather(torch.stack(self.outputs).sum()).sum())
        self.log("rate", self.optimizers().param_groups[0]["lr"])
        self.log("again", self.trainer.callback_metrics["train_loss_epoch"])
        self.outputs.clear()

    def validation_step(self, batch):
        logits = self.average(batch[0])
        self.log("val_loss", nn.functional.cross_entropy(logits, batch[1]), sync_dist=True)
        self.metrics.update(logits, batch[1])
        self.log_dict(self.metrics)

    def configure_optimizers(self):
        groups = [{"params": self.net[0].parameters()}, {"params": self.net[2].parameters(), "lr": 0.02}]
        optimizer = torch.optim.AdamW(groups, lr=0.01, eps=1e-3)
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.9, patience=0, threshold=1e-2)
        by_step = {"scheduler": plateau, "interval": "step", "monitor": "train_loss_step"}
        return [optimizer], [lr_scheduler.StepLR(optimizer, 1, 0.8), by_step]


class Tutorial(pl.LightningModule):
    """It has its own loaders, a layer that `setup` makes, a frozen norm, and a part that came in eval mode."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(5).requires_grad_(False)
        self.still = nn.Sequential(nn.BatchNorm1d(5), nn.Dropout(0.5)).eval()

    def setup(self, stage):
        if stage == "fit":
            self.net = network()

    def train_dataloader(self):
        return DataLoader(samples(22, 0), 4)

    def val_dataloader(self):
        return [DataLoader(samples(7, 1), 3), DataLoader(samples(5, 2), 4)]

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] * (2 + dataloader_idx), batch[1]

    def forward(self, x):
        return self.net(self.still(self.norm(x)))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("loss", nn.functional.cross_entropy(self(batch[0]), batch[1]) + batch_idx)

    def on_before_optimizer_step(self, optimizer):
        self.net[0].weight.grad *= 2

    def configure_optimizers(self):
        return [torch.optim.Adam(self.parameters(), 0.01, eps=1e-3)]


class Curves(pl.loggers.Logger):
    name = version = "curves"

    def __init__(self):
        self.curves = {}

    def log_hyperparams(self, *arguments, **named):
        pass

    def log_metrics(self, metrics, step=None):
        for name in metrics.keys() - {"epoch"}:
            self.curves.setdefault(name, []).append(float(metrics[name]))


def under_lightning(module, data=None, **arguments):
    """Returns the weights and the curves."""
    logger = Curves()
    quiet = dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = pl.Trainer(
        accelerator="cpu", logger=logger, log_every_n_steps=1, num_sanity_val_steps=0, **quiet, **arguments
    )
    trainer.fit(module, data)
    return module.state_dict(), logger.curves


if __name__ == "__main__":
    name, own, data, given, out = json.loads(sys.argv[1])
    found = under_lightning(globals()[name](**own), Samples(**data), devices=2, strategy="ddp", **given)
    if torch.distributed.get_rank() == 0:
        torch.save(found, out)
