# Warm up, stay stable, decay linearly.
_target_: onward.schedules.wsd
warmup: 5%  # a span
decay: 20%  # a span, at the end
floor: 0.0  # where the decay ends, as a fraction of the peak
