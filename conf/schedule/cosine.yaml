type: cosine
