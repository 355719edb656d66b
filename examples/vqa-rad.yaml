# VQA-RAD (Lau et al. 2018) from its original files: trainset.json, testset.json and images.zip.
#   vqaflow run --cores 2 --configfile examples/vqa-rad.yaml --config data_dir=DIR
name: vqa-rad

data:
  source: table
  questions: {train: trainset.json, test: testset.json}
  photos: images.zip
split:
  holdout: 0.1
answers:
  min_count: 1

extractors:
  grid: {backbone: timm/resnet18.a1_in1k, cells: 4}
shards: 1

branch_hidden: 128
models:
  updn: {hidden: 256}
training:
  batch_size: 64
gamma: 1

tables:
  main:
    caption: UpDn on VQA-RAD, with cross-entropy (γ = 0) and with LP-Focal.
    rows:
      gamma: [0, 1]
