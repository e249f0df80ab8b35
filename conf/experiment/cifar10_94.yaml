# @package _global_
# The airbench recipe on all 50,000 training images, scored with six views.
defaults:
  - override /data: cifar10
  - override /model: airbench
  - override /optimizer: muon
  - override /schedule: linear

data: {batch_size: 500, val_fraction: 0}
loss: {label_smoothing: 0.2}
optimizer: {lr: 0.12, momentum: 0.6, sgd_momentum: 0.85, weight_decay: 0.045, normalize: true}
augment: {flip: alternate, shift: 2}
trainer: {max_epochs: 8, tta: flip_shift}
