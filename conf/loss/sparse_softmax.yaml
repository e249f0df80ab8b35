type: sparse_softmax
