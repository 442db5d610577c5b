# What every command with a run directory shares.
defaults:
  - logger: local
  - _self_

seed: 0
device: auto # cpu, cuda or cuda:N; the other hardware keys follow it while they are auto
trainer: {} # options and callbacks for Lightning's Trainer, such as +trainer.profiler=simple
notes: {} # your own keys, such as +notes.idea=wider; they are recorded and change nothing

hydra:
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
