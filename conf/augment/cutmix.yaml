flip: true
shift: 4
cutmix: 1.0
