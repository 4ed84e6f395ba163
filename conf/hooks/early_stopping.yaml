# @package hooks.early_stopping
# Finish when eval.metric stops improving.
_target_: onward.hooks.early_stopping.EarlyStopping
patience: 3      # evaluations in a row without a gain
min_delta: 0.0   # a gain must be more than this
