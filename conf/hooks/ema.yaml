# @package hooks.ema
# A moving average of the weights, which evaluation, prediction and exported folders use.
_target_: onward.hooks.ema.EMA
decay: 0.999
warmup: 9     # after n averagings the decay is at most (1 + n) / (1 + n + warmup); 0: off
every: 1      # a span
