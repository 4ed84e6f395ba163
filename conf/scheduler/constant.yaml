_target_: onward.schedules.constant
warmup: 0  # a span
