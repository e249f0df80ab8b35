# The shape of Keller Jordan's airbench network (arXiv 2404.00498). Its rates suit optimizer=muon.
image_size: 32
normalize: dataset
blocks:
  - {name: whiten, type: conv, channels: 24, kernel: 2, padding: valid, bias: false, activation: gelu, init: {type: whiten}, lr_scale: 0}
  - &conv {name: conv1, type: conv, channels: 64, bias: false, activation: none, init: {type: identity}}
  - &pool {type: max_pool, padding: valid}
  - &norm {type: batch_norm, momentum: 0.4, scale: false, activation: gelu, lr_scale: 440}
  - {<<: *conv, name: conv2, channels: 64}
  - *norm
  - {<<: *conv, name: conv3, channels: 256}
  - *pool
  - *norm
  - {<<: *conv, name: conv4, channels: 256}
  - *norm
  - {<<: *conv, name: conv5, channels: 256}
  - *pool
  - *norm
  - {<<: *conv, name: conv6, channels: 256}
  - *norm
  - {type: global_pool, mode: max}
  - {name: logits, type: dense, bias: false, init: {std: 0.004}, lr_scale: 0.085}
