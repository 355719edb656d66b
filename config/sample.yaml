# A small UpDn on 4,000 images of VQA v2. It is small enough for a CPU.
name: sample
seeds: [0, 1, 2]

data:
  images: 4000
split:
  kind: changing_priors
  holdout: 0.1
answers:
  min_count: 2

features: grid
extractors:
  grid: {backbone: timm/resnet50.a1_in1k, image_size: 192}
shards: 2

gamma: 4
branch_hidden: 256
models:
  updn: {hidden: 256}
training:
  batch_size: 128

tables:
  main:
    caption: UpDn with cross-entropy (γ = 0) and with LP-Focal, on a sample of VQA v2.
    rows:
      gamma: [0, 4]

figures:
  cases:
    kind: cases
    caption: Questions that LP-Focal answers and cross-entropy does not.
    rows:
      gamma: [0, 4]
