_target_: onward.schedules.linear
warmup: 5%  # a span
floor: 0.0  # where the decay ends, as a fraction of the peak
