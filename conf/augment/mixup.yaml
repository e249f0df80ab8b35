flip: true
shift: 4
mixup: 0.2
