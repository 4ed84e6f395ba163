_target_: gated.task
