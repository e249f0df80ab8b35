# @package _global_
# The recipe of cifar10_94, narrower and shorter.
defaults:
  - cifar10_94
  - _self_

data: {batch_size: 250}
model:
  edits:
    conv1: {channels: 32}
    conv2: {channels: 32}
    conv3: {channels: 96}
    conv4: {channels: 96}
    conv5: {channels: 128}
    conv6: {channels: 128}
optimizer: {weight_decay: 0.03}
trainer: {max_epochs: 5}
