# A frozen DINOv2-small under a new last block. Pick another with model.blocks.backbone.model=NAME.
image_size: auto
normalize: none
blocks:
  - {name: backbone, type: pretrained, model: vit_small_patch14_dinov2.lvd142m, lr_scale: 0}
  - {name: logits, type: dense, init: {std: 0.001}}
