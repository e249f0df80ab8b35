type: custom
