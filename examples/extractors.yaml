# Compares four extractors and a blind baseline, with a small UpDn.
# For SLAKE, overlay its `data` settings and set answers.min_count to 1.
name: extractors
seeds: [0, 1, 2]

data: {images: 4000}
split: {holdout: 0.2}
answers: {min_count: 2}
text: {word_width: 64}
extractors:
  detr: {short_side: 256, min_regions: 16, max_regions: 16}
shards: 1

gamma: 0
objectives: {cross_entropy: {after: null}}
models: {updn: {hidden: 128}}
training: {batch_size: 64, epochs: 10}

tables:
  main:
    caption: In-domain accuracy with each kind of features.
    scored_on: holdout
    rows:
      - {label: No image, blind: true}
      - {label: ResNet-18, extractors.grid.backbone: timm/resnet18.a1_in1k}
      - {label: ResNet-50, extractors.grid.backbone: timm/resnet50.a1_in1k}
      - {label: DINOv2-S, extractors.grid.backbone: timm/vit_small_patch14_dinov2.lvd142m}
      - {label: DETR, features: detr}
