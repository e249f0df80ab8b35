# @package _global_
# The classic settings: plain SGD at 0.1, for 50,000 steps on all 50,000 images.
defaults:
  - override /data: cifar10
  - override /model: cifar10
  - override /optimizer: sgd

data: {val_fraction: 0}
optimizer: {lr: 0.1, momentum: 0}
trainer: {max_steps: 50000}
