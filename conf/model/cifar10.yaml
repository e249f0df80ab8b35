# The network of TensorFlow's CIFAR-10 tutorial: 1,756,426 parameters with 10 classes.
image_size: 32
blocks:
  - {name: conv1, type: conv, channels: 64, kernel: 5, init: {std: 0.05, bias: 0.1}}
  - {name: pool1, type: max_pool, kernel: 3, stride: 2}
  - {name: norm1, type: lrn}
  - {name: conv2, type: conv, channels: 64, kernel: 5, init: {std: 0.05, bias: 0.1}}
  - {name: norm2, type: lrn}
  - {name: pool2, type: max_pool, kernel: 3, stride: 2}
  - {name: local3, type: dense, units: 384, init: {std: 0.004, bias: 0.1}}
  - {name: local4, type: dense, units: 192, init: {std: 0.004, bias: 0.1}}
  - {name: logits, type: dense, init: {std: 0.005208333333333333, bias: 0.1}}  # 1/192
