# @package _global_
# photo128 on drawn pictures, with no download.
defaults:
  - override /data: demo
  - override /model: photo128
  - override /schedule: cosine

trainer: {max_epochs: 15}
