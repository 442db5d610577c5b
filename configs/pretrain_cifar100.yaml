# The authors publish no config for CIFAR-100. Using CIFAR-10's is our choice, and untuned.
defaults:
  - pretrain_cifar10
  - override data: cifar100
  - _self_

projector:
  mu: 3.0 # ours, from the paper's 1, 3 and 10: more classes need more eigenvalues
