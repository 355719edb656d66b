# An overlay that makes any study small enough for a CPU:
#   vqaflow run --cores 2 --configfile config/lp-focal.yaml config/small.yaml
shrink:
  width: 0.1
  seeds: 1
  set:
    data.images: 4000
    split.holdout: 0.1
    text: {glove: null, word_width: 64}
    answers: {min_count: 2, top: 100}
    training: {epochs: 3, batch_size: 64, schedule: [{after: 3, times: 0.5}, {after: 5, times: 0.25}]}
    objectives:  # BCE-based objectives converge more slowly, so they get more epochs.
      bce: &binary {training: {epochs: 8, start_at_prior: true}}
      lm: *binary
      css: *binary
      gge: *binary
      d_vqa: *binary
      genb: *binary
      # These objectives have no warm-up phase, so they also get more epochs.
      cf_vqa: &longer {training: {epochs: 8, learning_rate: 0.002, schedule: []}}
      advreg: *longer
      rubi: *longer
      adavqa: *longer
      rmlvqa: *longer
      lang_att: *longer
    models:
      ban: {glimpses: 2}
      mcan: {layers: 2, training: {learning_rate: 0.001}}
      lstm_vgg: {train_embedding: true, training: {epochs: 15}}
    extractors:
      detr: {short_side: 256}
  replace:
    features: {visual_genome: detr, detectron2: detr}
    split.kind: {vqa_cp_v2: changing_priors}
    extractors.grid.backbone: {timm/resnet152.a1_in1k: timm/resnet50.a1_in1k}
