"""The two founding networks in TensorFlow, at its fastest: one graph, no summaries.

python peer_tensorflow.py cifar10|photo128 bf16|fp32 [DATA.npz]

Prints the median step on one fixed batch and, given data, the time of an epoch with validation.
"""

import json
import sys
import time

import numpy as np
import tensorflow as tf

# Image size, pooling window, and each layer's weight shape and initial deviation.
NETS = {
    "cifar10": (32, 3, [((5, 5, 3, 64), 0.05), ((5, 5, 64, 64), 0.05), ((4096, 384), 0.004),
                        ((384, 192), 0.004), ((192, 10), 1 / 192)]),
    "photo128": (128, 2, [((3, 3, 3, 16), 0.1), ((3, 3, 16, 16), 0.1), ((16384, 128), 0.04),
                          ((128, 128), 0.04), ((128, 11), 0.04)]),
}  # fmt: skip
BATCH = 64


def main(name, precision, data_file=None):
    options = {"auto_mixed_precision_onednn_bfloat16": precision == "bf16"}
    tf.config.optimizer.set_experimental_options(options)
    size, window, layers = NETS[name]
    weights = [tf.Variable(tf.random.truncated_normal(shape, 0, std)) for shape, std in layers]
    biases = [tf.Variable(tf.fill(shape[-1:], 0.1)) for shape, _ in layers]
    adam = tf.compat.v1.train.AdamOptimizer(1e-4)

    def layer(index, x):
        w = weights[index]
        y = tf.nn.bias_add(tf.nn.conv2d(x, w, 1, "SAME") if index < 2 else x @ w, biases[index])
        return tf.nn.relu(y) if index < 4 else y

    def lrn(x):
        return tf.nn.lrn(x, depth_radius=4, bias=1.0, alpha=0.001 / 9, beta=0.75)

    def pool(x):
        return tf.nn.max_pool2d(x, window, 2, "SAME")

    @tf.function
    def forward(x):
        x = pool(lrn(layer(1, lrn(pool(layer(0, x))))))
        return layer(4, layer(3, layer(2, tf.reshape(x, (x.shape[0], -1)))))

    @tf.function
    def step(images, labels):
        with tf.GradientTape() as tape:
            each = tf.nn.sparse_softmax_cross_entropy_with_logits(
                labels, forward.python_function(images)
            )
            loss = tf.reduce_mean(each)
        variables = weights + biases
        adam.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
        return loss

    images, labels = tf.random.normal((BATCH, size, size, 3)), tf.range(BATCH, dtype=tf.int64) % 10
    times = []
    for _ in range(70):
        start = time.perf_counter()
        float(step(images, labels))
        times.append(time.perf_counter() - start)
    found = {"step": float(np.median(times[10:]))}

    if data_file:
        data = np.load(data_file)
        train, val = (
            tf.data.Dataset.from_tensor_slices((data[f"{split}_images"], data[f"{split}_labels"]))
            .batch(BATCH, drop_remainder=True)
            .map(lambda x, y: (tf.image.per_image_standardization(x), y))
            .prefetch(2)
            for split in ("train", "val")
        )
        forward(images)
        start = time.perf_counter()
        for batch in train:
            float(step(*batch))
        for batch, _ in val:
            forward(batch).numpy()
        found["epoch"] = time.perf_counter() - start
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
