# @package _global_
# A pretrained ResNet-18 on a few hundred photos or more: add data.root=DIR.
defaults:
  - override /data: folder
  - override /model: pretrained
  - override /optimizer: adamw
  - override /schedule: one_cycle

data: {batch_size: 32}
optimizer: {lr: 0.002}
augment: {flip: true}
trainer: {max_epochs: 5}
