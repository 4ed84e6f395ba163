_target_: onward.schedules.inverse_sqrt
warmup: 5%  # a span
floor: 0.0  # the least rate, as a fraction of the peak
