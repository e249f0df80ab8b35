flip: true
colour: 0.3
