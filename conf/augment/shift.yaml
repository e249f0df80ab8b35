shift: 4
