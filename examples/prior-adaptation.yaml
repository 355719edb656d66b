# Logit adjustment and prior adaptation on real questions, with object classes as features, as in coco-classes.yaml.
name: prior-adaptation

split: {kind: changing_priors, holdout: 0.1, validation: 0.15}
text: {word_width: 64}
features: imported
extractors: {imported: {sources: [coco-classes.zip]}}

gamma: 0
objectives: {cross_entropy: {after: null}}
models: {updn: {hidden: 128}}
training: {epochs: 6, learning_rate: 0.002}
controls: {enabled: false}

tables:
  main:
    baseline: Cross-entropy
    metrics: overall
    columns:
      split.seed: [1, 2, 3]
    rows:
      - {label: Cross-entropy}
      - {label: Logit adjustment, inference: logit_adjustment}
      - {label: Prior adaptation, inference: prior_adaptation}
      - label: With λ chosen on validation
        inference: prior_adaptation
        select: {inferences.prior_adaptation.penalty: [1, 3, 10]}
