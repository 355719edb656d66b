# An overlay for config/vqa-cp-v1.yaml: a question-only (blind) model that is small enough for a CPU.
name: vqa-cp-v1-blind

split:
  holdout: 0
text: {glove: null, word_width: 128}
models:
  updn: {hidden: 128}
objectives:
  cross_entropy: {after: null}
training:
  epochs: 6

tables:
  main:
    caption: A blind UpDn on VQA-CP v1.
    rows:
      - {label: Blind, gamma: 0, blind: true}
