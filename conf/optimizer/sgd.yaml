type: sgd
