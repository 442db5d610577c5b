# A sweep that W&B steers: wandb sweep configs/wandb_sweep.yml, then wandb agent --count 30 ID
# This is W&B's file, not Hydra's. Name your data in `command`, as data=folder and data.path=DIR.
program: ksse
method: bayes # or random; grid needs `values` for every parameter
metric:
  name: ksse/val/top1
  goal: maximize
parameters:
  graph.column_weight:
    values: [12, 28, 34, 48]
  graph.thawed_per_class:
    distribution: int_uniform
    min: 2
    max: 10
  affinity.width:
    distribution: log_uniform_values
    min: 0.25
    max: 4.0
command:
  - ${env}
  - ksse
  - logger=wandb
  - test=false
  - ${args_no_hyphens}
