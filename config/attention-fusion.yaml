# Visual Question Answering: Attention and Fusion Based Approaches (Bose et al. 2021), at full size.
name: attention-fusion
published: published/attention-fusion.yaml
seeds: [0, 1, 2]

text:
  glove: glove.6B.zip
answers:
  kind: customary
features: bottom_up
normalise_features: true
extractors:
  bottom_up: {prefer: fixed, detector: visual_genome}

model: guided_attention
objective: bce
objectives:
  bce: {keep_optimizer: false}
  cross_entropy: {after: null}
training: {optimizer: adamax, learning_rate: 0.002, batch_size: 512, epochs: 45, schedule: []}

tables:
  table-1:
    kind: counts
    caption: The size of the data.

  table-2:
    caption: Yes/no questions, with a single label and a softmax loss.
    set: &single_label
      objective: cross_entropy
      answers: {kind: yes_no, single_label: true}
      training: {optimizer: adam, learning_rate: 0.001}
      models.guided_attention.fusion: product
    metrics: overall
    rows:
      - {label: "Grid, GRU 512", features: grid, normalise_features: false, models.guided_attention: {hidden: 512}}
      - {label: "Grid, two-way GRU 512", features: grid, normalise_features: false, models.guided_attention: {hidden: 512, two_way: true}}
      - {label: "Regions, two-way GRU 512", models.guided_attention: {hidden: 512, two_way: true}}
      - {label: "Regions, two-way GRU 1280", models.guided_attention: {two_way: true}}
      - {label: "Regions, BERT 1024", models.guided_attention: {hidden: 1024, encoder: bert}}

  table-3:
    caption: Questions with one of the commonest answers.
    set:
      <<: *single_label
      answers: {kind: top, single_label: true}
    metrics: [yes_no, number, other]
    rows:
      - {label: "Regions, GRU 1280, MFB", models.guided_attention: {fusion: mfb}}
      - {label: "Grid, GRU 1024, product", features: grid, normalise_features: false, models.guided_attention: {hidden: 1024}}
      - {label: "VGG, two-layer LSTM", features: pooled, model: lstm_vgg, training: {epochs: 10, batch_size: 256}}

  table-4:
    caption: All questions, with regions, MFB and a multi-label loss.
    rows:
      - {label: "GRU, MFB 1000, Leaky ReLU"}
      - {label: "GRU, MFB 1000, Tanh", models.guided_attention: {activation: tanh}}
      - {label: "GRU, MFB 500, Leaky ReLU", models.guided_attention: {mfb_output: 500}}
      - {label: "LSTM, MFB 500, Leaky ReLU", models.guided_attention: {mfb_output: 500, encoder: lstm}}
      - {label: Tips and Tricks, quoted: true}
      - {label: UpDn, quoted: true}

figures:
  figure-8:
    kind: question_lengths
    caption: The lengths of the training questions.
  figure-10:
    kind: top_answers
    caption: The twenty commonest answers.
  figure-11:
    kind: grad_cam
    caption: Grad-CAM and attention, for a right and a wrong answer.

# The submission is skipped if data_dir has the published features for train + val, but not those for test2015.
submissions:
  test2015:
    set: {split.kind: train_val}
