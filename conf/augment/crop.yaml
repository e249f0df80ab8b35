flip: true
crop: 0.5
