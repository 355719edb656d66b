# An overlay for the demo that adds a user-defined objective and a user-defined model:
#   vqaflow run --cores 2 --configfile config/config.yaml examples/own-code.yaml
name: own-code

objectives:
  logit_adjustment: {file: logit_adjustment.py}
models:
  bag_of_words: {file: bag_of_words.py}

tables:
  backbones: null
  fractions: null
  main:
    caption: A loss of our own beside LP-Focal.
    rows:
      - {label: Cross-entropy, gamma: 0}
      - {label: LP-Focal}
      - {label: Logit adjustment, objective: logit_adjustment}
  own-model:
    caption: A model of our own, at two widths.
    set: {model: bag_of_words, gamma: 0}
    rows:
      models.bag_of_words.hidden: [32, 128]
