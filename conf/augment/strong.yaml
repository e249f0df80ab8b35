flip: true
crop: 0.35
colour: 0.3
cutout: 0.25
mixup: 0.2
cutmix: 1.0
