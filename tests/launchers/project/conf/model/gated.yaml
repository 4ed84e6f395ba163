_target_: gated.model
