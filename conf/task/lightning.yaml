# The steps and hooks of a LightningModule. Choose it with experiment=lightning.
_target_: onward.recipes.lightning.task.LightningTask
