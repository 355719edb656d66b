# An overlay for the demo: compares prior adaptation with LP-Focal, on scenes generated with three other seeds.
name: prior-adaptation-scenes
controls: {enabled: false}
figures: {attention: null}
tables:
  backbones: null
  fractions: null
  main:
    caption: Prior adaptation and LP-Focal on generated scenes.
    columns:
      - {label: "201", data.seed: 201, seed: 201}
      - {label: "202", data.seed: 202, seed: 202}
      - {label: "203", data.seed: 203, seed: 203}
    rows:
      - {label: Cross-entropy, gamma: 0}
      - {label: LP-Focal}
      - {label: Prior adaptation, gamma: 0, inference: prior_adaptation}
