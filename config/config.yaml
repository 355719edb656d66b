# The demo: generated scenes whose answer priors differ between the training and test splits.
name: demo

data:
  source: scenes
  images: 6000
split:
  holdout: 0.1
text:
  word_width: 32

# A network with random weights is sufficient for simple shapes, and needs no download.
features: grid
extractors:
  grid: {backbone: timm/convnext_atto, pretrained: false, image_size: 128}
shards: 2

gamma: 2
branch_hidden: 64
training:
  epochs: 4
  batch_size: 128
  learning_rate: 0.002
  schedule: [{after: 4, times: 0.5}, {after: 6, times: 0.25}]
models:
  updn: {hidden: 128}
  ban: {hidden: 64, glimpses: 2}
  mcan: {hidden: 64, layers: 1, heads: 4, pooling_hidden: 64}

tables:
  main:
    caption: UpDn with cross-entropy (γ = 0) and with LP-Focal.
    rows:
      gamma: [0, 2]
  backbones:
    caption: The same on each backbone.
    rows:
      model: [updn, ban, mcan]
      gamma: [0, 2]
  fractions:
    caption: UpDn on half of the training questions and on all.
    rows:
      fraction: [0.5, 1]
      gamma: [0, 2]

figures:
  attention:
    kind: grad_cam
    caption: Where UpDn looks, for a right and a wrong answer.
