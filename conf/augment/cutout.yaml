flip: true
shift: 4
cutout: 0.4
