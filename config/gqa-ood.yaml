# GQA-OOD (Kervadec et al. 2021): train only on GQA's balanced training split, and test on frequent and rare answers.
# docs/benchmarks.md says where to get the files for data_dir.
name: gqa-ood
published: published/gqa-ood.yaml
seeds: [0, 1, 2]

data:
  source: table
  questions: {train: train_balanced_questions.json, test: ood_testdev_all.json}
  columns: {question_type: groups.local}
answers:
  min_count: 1
text: {glove: glove.6B.zip, max_tokens: 29}
features: imported
extractors:
  imported: {sources: [objects]}

tests:
  head: {kind: head}
  tail: {kind: tail}

tables:
  main:
    caption: UpDn on GQA-OOD's test-dev.
    rows:
      - {label: UpDn, gamma: 0}
      - {label: RUBi, objective: rubi}
      - {label: LP-Focal, gamma: 4}
    columns:
      scored_on: [test, tail, head]
    metrics: overall
