lr: 0.05
seed: 0
duration: 9
batch_size: 8
micro_batch_size: null
drop_last: false
clip_norm: 1.0
clip_value: null
precision: bf16
device: cpu
compile: false
deterministic: true
workers: 0
strategy: fsdp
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
  every: 1
eval:
  every: null
  batches: null
  metric: val/loss
  mode: min
  at_start: false
checkpoint:
  every: 10min
  keep_last: 1
  keep_best: 1
  keep_every: null
memory:
  blocks: null
  recompute: false
  meta_init: false
run:
  name: v1
  root: null
  dir: fsdp
mlflow:
  uri: null
  experiment: null
  checkpoints: weights
  live: false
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
  retries: 3
  wait: false
  dry_run: false
hooks:
  pause:
    _target_: release_1_bf16.Pause
model:
  _target_: release_1_bf16.model
data:
  _target_: release_1_bf16.data
task:
  _target_: release_1_bf16.task
