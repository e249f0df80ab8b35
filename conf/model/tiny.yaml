# Small enough to train in a blink, for smoke tests and first tries.
image_size: 32
blocks:
  - {name: conv1, type: conv, channels: 8}
  - {name: pool1, type: max_pool}
  - {name: conv2, type: conv, channels: 16}
  - {name: pool2, type: max_pool}
  - {name: local3, type: dense, units: 32}
  - {name: logits, type: dense}
