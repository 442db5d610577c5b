# The key comes from `wandb login` or WANDB_API_KEY, never from a config.
_target_: ksse.WandbLogger
project: null # null takes WANDB_PROJECT, or else ksse
entity: null # null takes WANDB_ENTITY
mode: null # online or offline; null takes WANDB_MODE
group: null # null takes WANDB_RUN_GROUP, or else groups the jobs of one sweep
tags: []
save_model: auto # auto saves the model of a single run and of a sweep's winner
timeout: 30 # seconds that a finished job waits for W&B
