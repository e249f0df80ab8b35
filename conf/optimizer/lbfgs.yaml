type: lbfgs
