type: sigmoid
