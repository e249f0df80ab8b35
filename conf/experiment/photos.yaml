# @package _global_
# What `cnn-lab learn PATH` runs: a head on frozen features, scored and audited out of fold.
defaults:
  - override /data: folder
  - override /model: frozen
  - override /loss: auto
  - override /optimizer: lbfgs

data: {cross_validation: 5, val_fraction: 0}
