# @package _global_
# photo128 on your own photos: add data.root=DIR.
defaults:
  - override /data: folder
  - override /model: photo128
  - override /loss: softmax
  - override /optimizer: adam
