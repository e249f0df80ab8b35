# Chosen by `cnn_lab.train(data=…)` and `cnn_lab.learn(data=…)`.
type: arrays
