source: Bose et al. 2021
questions: 658111

accuracy: simple

# A difference is shown only if each setting of the run has the value listed here, or vqaflow's default if not listed.
settings:
  text.glove: glove.6B.zip
  answers.kind: customary
  features: imported
  extractors.imported.visual_genome: fixed
  normalise_features: true
  model: guided_attention
  objective: bce
  objectives: {bce: {keep_optimizer: false}, cross_entropy: {after: null}}
  training: {optimizer: adamax, learning_rate: 0.002, batch_size: 512, epochs: 45, schedule: []}
conditions:
  any_of:
    split.holdout: [0, 0.02]
    extractors.grid.backbone: [timm/resnet152.a1_in1k, timm/resnet152.tv_in1k]
    text.glove: [glove.6B.zip, glove.6B.300d.txt]
rows:
  "Regions, two-way GRU 1280":
    settings: &yes_no
      objective: cross_entropy
      answers: {kind: yes_no, single_label: true}
      training: {optimizer: adam, learning_rate: 0.001}
      models.guided_attention: {fusion: product, two_way: true}
  "Regions, two-way GRU 512": {settings: {<<: *yes_no, models.guided_attention.hidden: 512}}
  "Grid, two-way GRU 512":
    settings: &grid {<<: *yes_no, features: grid, normalise_features: false, models.guided_attention.hidden: 512}
  "Grid, GRU 512": {settings: {<<: *grid, models.guided_attention.two_way: false}}
  "Regions, BERT 1024": {settings: {<<: *yes_no, models.guided_attention: {fusion: product, hidden: 1024, encoder: bert}}}
  "Regions, GRU 1280, MFB":
    settings: &top {<<: *yes_no, answers: {kind: top, single_label: true}, models.guided_attention: {fusion: mfb}}
  "Grid, GRU 1024, product":
    settings: {<<: *top, features: grid, normalise_features: false, models.guided_attention: {fusion: product, hidden: 1024}}
  "VGG, two-layer LSTM":
    settings: {<<: *top, features: pooled, model: lstm_vgg, training.epochs: 10, training.batch_size: 256}
  "GRU, MFB 1000, Tanh": {settings: {models.guided_attention: {activation: tanh}}}
  "GRU, MFB 500, Leaky ReLU": {settings: {models.guided_attention: {mfb_output: 500}}}
  "LSTM, MFB 500, Leaky ReLU": {settings: {models.guided_attention: {mfb_output: 500, encoder: lstm}}}
  "Tips and Tricks": {accuracy: official}  # the paper quotes this row and the next from the original papers
  "UpDn": {accuracy: official}

defaults:
  fraction: 1
  blind: false

counts:  # Table 1
  train: {images: 82783, questions: 443757, answered: 443757}
  val: {images: 40504, questions: 214354, answered: 214354}
  test: {images: 81434, questions: 447793}

numbers:
  # Table 2
  - {where: {label: "Grid, GRU 512"}, overall: 72.25}
  - {where: {label: "Grid, two-way GRU 512"}, overall: 73.05}
  - {where: {label: "Regions, two-way GRU 512"}, overall: 74.7}
  - {where: {label: "Regions, two-way GRU 1280"}, overall: 74.93}
  - {where: {label: "Regions, BERT 1024"}, overall: 74.7}
  # Table 3
  - {where: {label: "Regions, GRU 1280, MFB"}, other: 60.95, number: 45.23, yes_no: 80.11}
  - {where: {label: "Grid, GRU 1024, product"}, other: 54.11, number: 39.55, yes_no: 76.29}
  - {where: {label: "VGG, two-layer LSTM"}, other: 57.45, number: 35.56, yes_no: 75.36}
  # Table 4
  - {where: {label: "GRU, MFB 1000, Leaky ReLU"}, overall: 64.44, other: 57.25, number: 45.54, yes_no: 80.67}
  - {where: {label: "GRU, MFB 1000, Tanh"}, overall: 64.03, other: 56.7, number: 42.68, yes_no: 80.58}
  - {where: {label: "GRU, MFB 500, Leaky ReLU"}, overall: 64.73, other: 57.33, number: 44.24, yes_no: 81.08}
  - {where: {label: "LSTM, MFB 500, Leaky ReLU"}, overall: 64.53, other: 57.19, number: 44.01, yes_no: 80.81}
  - {where: {label: "Tips and Tricks"}, overall: 63.15, other: 55.81, number: 42.87, yes_no: 80.07}
  - {where: {label: "UpDn"}, overall: 63.2, other: 55.8, number: 42.8, yes_no: 80.3}
