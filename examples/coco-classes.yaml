# An overlay for a CPU: real questions, with each image's annotated object classes instead of extracted features.
# coco-classes.zip is a bottom-up TSV with one region for each class that COCO annotates in the image.
shrink:
  width: 0.125
  seeds: 1
  set:
    split: {kind: changing_priors, holdout: 0.1}
    text: {glove: null, word_width: 64}
    features: imported
    extractors.imported: {sources: [coco-classes.zip]}
    training: {epochs: 3, batch_size: 256, learning_rate: 0.002, optimizer: adam, schedule: []}
    objectives:  # Objectives without a warm-up phase get six epochs, the same total as the others.
      advreg: &six {training: {epochs: 6}}
      rubi: *six
      cf_vqa: *six
      adavqa: *six
      rmlvqa: *six
      lang_att: *six
      bce: &binary {training: {epochs: 6, start_at_prior: true}}
      lm: *binary
      css: *binary
      gge: *binary
      d_vqa: *binary
      genb: *binary
