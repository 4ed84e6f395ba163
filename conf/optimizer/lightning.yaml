# What a LightningModule's configure_optimizers makes. Choose it with experiment=lightning.
_target_: onward.recipes.lightning.optimizers.configure_optimizers
