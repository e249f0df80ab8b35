# A narrow network for 128 px photos: 2,117,979 parameters with 11 classes.
image_size: 128
blocks:
  - {name: conv1, type: conv, channels: 16, init: {std: 0.1, bias: 0.1}}
  - {name: pool1, type: max_pool}
  - {name: norm1, type: lrn}
  - {name: conv2, type: conv, channels: 16, init: {std: 0.1, bias: 0.1}}
  - {name: norm2, type: lrn}
  - {name: pool2, type: max_pool}
  - {name: local3, type: dense, units: 128, init: {std: 0.04, bias: 0.1}}
  - {name: local4, type: dense, units: 128, init: {std: 0.04, bias: 0.1}}
  - {name: logits, type: dense, init: {std: 0.04, bias: 0.1}}
