# One GPU a job. A job that is preempted or runs out of time is requeued, and resumes.
defaults:
  - submitit_slurm

name: ksse
partition: null
account: null
gpus_per_node: 1
cpus_per_task: 8
mem_gb: 64
timeout_min: 120
max_num_timeout: 10
array_parallelism: 16
