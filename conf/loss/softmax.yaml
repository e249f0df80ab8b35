type: softmax
