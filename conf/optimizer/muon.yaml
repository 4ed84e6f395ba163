# Muon for the hidden matrices. Embeddings, the output layer, biases and norms go to `rest`.
_target_: torch.optim.Muon
momentum: 0.95
weight_decay: 0.01
adjust_lr_fn: match_rms_adamw  # so that one `lr` suits both
rest:
  _target_: torch.optim.AdamW
  betas: [0.9, 0.95]
