type: auto
