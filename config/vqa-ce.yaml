# VQA-CE (Dancette et al. 2021): VQA v2 val, partitioned by whether a shortcut gives the correct answer.
# data_dir needs counterexamples.json and hard.json. See docs/benchmarks.md.
name: vqa-ce
published: published/vqa-ce.yaml
seeds: [0, 1, 2]

text:
  glove: glove.6B.zip
features: bottom_up
extractors:
  bottom_up: {detector: visual_genome}

tests:
  counterexamples: {ids: counterexamples.json}
  easy: {without: [counterexamples.json, hard.json]}

tables:
  main:
    caption: UpDn on VQA v2's val, and on VQA-CE's parts of it.
    rows:
      - {label: UpDn, gamma: 0}
      - {label: RUBi, objective: rubi}
      - {label: LP-Focal, gamma: 4}
    columns:
      scored_on: [test, counterexamples, easy]
    metrics: overall
