# Lowers the rate when `scheduler.metric`, by default `eval.metric`, stops improving.
_target_: torch.optim.lr_scheduler.ReduceLROnPlateau
warmup: 0    # a span
factor: 0.5
patience: 2  # evaluations without improvement that are let pass
floor: 0.0   # the least rate, as a fraction of the peak
