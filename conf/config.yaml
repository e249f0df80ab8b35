# The groups and their default options. Every key's default value lives in cnn_lab/settings/;
# `cnn-lab --cfg job` prints them all.
defaults:
  - _self_
  - data: cifar10
  - model: null  # cifar10 for CIFAR-10, photo128 for other data
  - loss: sparse_softmax
  - optimizer: adam
  - schedule: constant
  - augment: none
  - experiment: null

hydra:
  job:
    name: cnn-lab
  run:
    dir: ""  # a new folder under outputs/
  sweep:
    dir: ""
