lr: 0.05
seed: 0
duration: 12
batch_size: 8
micro_batch_size: null
drop_last: false
clip_norm: 1.0
clip_value: null
precision: fp64
device: cpu
compile: false
deterministic: true
workers: 0
strategy: ddp
non_finite_retries: 10
watchdog: 30min
optimizer:
  _target_: torch.optim.AdamW
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.01
scheduler:
  _target_: onward.schedules.cosine
  warmup: 5%
  floor: 0.0
components: {}
init:
  path: null
  strict: true
log:
  every: 2
eval:
  every: 6
  batches: null
  metric: val/loss
  mode: min
  at_start: false
  check: true
checkpoint:
  every: 10min
  keep_last: 1
  keep_best: 1
  keep_every: null
memory:
  blocks: null
  recompute: false
  meta_init: false
  shard_ranks: null
spikes:
  action: warn
  sigma: 6
  window: 128
  rollbacks: 3
  lr_factor: 1.0
search:
  trials: null
  seed: 0
  rungs: []
  reduction: 3
  repeats:
  - seed
run:
  name: stored
  root: null
  dir: finished
mlflow:
  uri: null
  experiment: null
  checkpoints: weights
  live: null
launcher:
  kind: local
  ranks: 1
  max_parallel: null
  runs_per_gpu: 1
  check_data: true
  nodes: 1
  gpus: null
  cpus: null
  memory: null
  time: null
  warning: null
  partition: null
  account: null
  qos: null
  constraint: null
  mail: null
  setup: []
  sbatch: {}
  srun: null
  python: null
  retries: 3
  wait: false
  dry_run: false
hooks:
  ema:
    _target_: onward.hooks.ema.EMA
    decay: 0.999
    warmup: 9
    every: 1
model:
  _target_: format_2.Net
data:
  _target_: format_2.data
task:
  _target_: format_2.Task
