"""A timm model in stock torch, channels last, on one fixed batch of 32 with random weights.

python peer_backbone.py frozen|step MODEL SIDE bf16|fp32
python peer_backbone.py export|frozen MODEL SIDE FILE.onnx      onnxruntime's dynamic int8

Prints the median seconds for an image, or for a training step with fused AdamW.
"""

import os
import statistics
import sys
import time

BATCH, SECONDS = 32, 2


def build(name, side, classes):
    import timm
    import torch

    fixed = timm.models.get_pretrained_cfg(name).fixed_input_size
    model = timm.create_model(name, num_classes=classes, **({"img_size": side} if fixed else {}))
    images = torch.randn(BATCH, side, side, 3).permute(0, 3, 1, 2)
    return model.to(memory_format=torch.channels_last), images


def in_torch(work, name, side, precision):
    import torch

    model, images = build(name, side, 11 * (work == "step"))
    labels, adam = torch.arange(BATCH) % 11, torch.optim.AdamW(model.parameters(), fused=True)
    autocast = torch.autocast("cpu", enabled=precision == "bf16")

    def step():
        adam.zero_grad()
        with autocast:
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        adam.step()

    def frozen():
        with torch.inference_mode(), autocast:
            model.eval()(images)

    return step if work == "step" else frozen


def export(name, side, file):
    import onnx
    import torch
    from onnxruntime.quantization import quantize_dynamic

    model, images = build(name, side, 0)
    graph = torch.onnx.export(model.eval(), (images,), input_names=["x"], verbose=False).model_proto
    del graph.graph.value_info[:]  # the quantiser infers the shapes itself
    onnx.save(graph, file)
    quantize_dynamic(file, file, ["MatMul", "Gemm"], per_channel=True)


def in_onnxruntime(side, file):
    import numpy as np
    import onnxruntime

    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    images = np.random.default_rng(0).standard_normal((BATCH, 3, side, side), np.float32)
    return lambda: session.run(None, {"x": images})


def main(work, name, side, way):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    if work == "export":
        return export(name, int(side), way)
    onnx = way.endswith(".onnx")
    run, times = (
        in_onnxruntime(int(side), way) if onnx else in_torch(work, name, int(side), way),
        [],
    )
    while len(times) < 3 or sum(times[1:]) < SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    print(statistics.median(times[1:]) / (1 if work == "step" else BATCH))


if __name__ == "__main__":
    main(*sys.argv[1:])
