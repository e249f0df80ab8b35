# @package _global_
# A few seconds, offline: does everything run?
defaults:
  - override /data: demo
  - override /model: tiny

data: {images: 330, batch_size: 16, val_fraction: 0.2}
optimizer: {lr: 0.003}
trainer: {max_epochs: 3}
