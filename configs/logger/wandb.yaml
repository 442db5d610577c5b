# The key comes from `wandb login` or WANDB_API_KEY, never from a config.
_target_: ksse.WandbLogger
project: ksse
entity: null
mode: null # online or offline; null leaves it to WANDB_MODE
group: null # null groups the jobs of one sweep
tags: []
save_model: true
