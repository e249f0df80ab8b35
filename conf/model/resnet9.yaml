# A nine-layer residual network with batch norm.
image_size: 32
normalize: dataset
blocks:
  - {type: conv, channels: 64, batch_norm: true}
  - {type: conv, channels: 128, batch_norm: true}
  - {type: max_pool}
  - {type: residual, blocks: [{type: repeat, times: 2, blocks: [{type: conv, channels: 128, batch_norm: true}]}]}
  - {type: conv, channels: 256, batch_norm: true}
  - {type: max_pool}
  - {type: conv, channels: 512, batch_norm: true}
  - {type: max_pool}
  - {type: residual, blocks: [{type: repeat, times: 2, blocks: [{type: conv, channels: 512, batch_norm: true}]}]}
  - {type: global_pool, mode: max}
  - {name: logits, type: dense, init: {std: 0.005}}
