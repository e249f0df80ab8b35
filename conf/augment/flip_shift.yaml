flip: true
shift: 4
