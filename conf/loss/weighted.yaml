type: weighted
