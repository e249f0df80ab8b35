# A timm backbone under a new last block. Pick another with model.blocks.backbone.model=NAME.
image_size: 128
normalize: none
blocks:
  - {name: backbone, type: pretrained, model: resnet18.a1_in1k}
  - {name: logits, type: dense, init: {std: 0.01}}
