# Every debiasing method on UpDn, each with its published training configuration. All follow one protocol: the last
# epoch is reported, the answer list and answer statistics come from the training split alone, and there are
# three seeds. A gain is measured against the same training with the plain loss.
name: debiasing
published: published/debiasing.yaml
seeds: [0, 1, 2]

split:
  kind: vqa_cp_v2
text:
  glove: glove.6B.zip
features: bottom_up
extractors:
  bottom_up: {detector: visual_genome}
gamma: 4
objectives:
  bce: {training: &updn {optimizer: adamax, learning_rate: 0.002, batch_size: 512, epochs: 30, schedule: []}}
  lm: {training: {<<: *updn, epochs: 15}, entropy_weight: 0.36}
  rubi:
    training:
      learning_rate: 0.0003
      schedule: [
        {after: 0, times: 0.5}, {after: 1, times: 0.75}, {after: 2, times: 1}, {after: 3, times: 1.25},
        {after: 4, times: 1.5}, {after: 5, times: 1.75}, {after: 6, times: 2}, {after: 14, times: 0.5},
        {after: 16, times: 0.125}, {after: 18, times: 0.03125}, {after: 20, times: 0.0078125}]
  ssl:
    training:
      epochs: 28
      schedule: &halving [
        {after: 10, times: 0.5}, {after: 15, times: 0.25}, {after: 20, times: 0.125}, {after: 25, times: 0.0625},
        {after: 30, times: 0.03125}, {after: 35, times: 0.015625}]

tests:
  tail: {kind: tail}

controls:
  tables: [main]

tables:
  main:
    caption: Debiasing methods on UpDn, under changing priors.
    rows: &methods
      - {label: UpDn, objective: bce}
      - {label: Cross-entropy, gamma: 0}
      - {label: AdvReg, objective: advreg}
      - {label: RUBi, objective: rubi}
      - {label: LM+H, objective: lm}
      - {label: AttAlign, objective: att_align}
      - {label: HINT, objective: hint}
      - {label: SCR, objective: scr}
      - label: SSL
        objective: ssl
        objectives.bce.training: {optimizer: adam, learning_rate: 0.001, batch_size: 256, epochs: 12, schedule: *halving}
      - {label: LangAtt, objective: lang_att, model: lang_att, baseline: UpDn}
      - {label: CSS on words, objective: css}
      - {label: CSS, objective: css, objectives.css.regions: true}
      - {label: CF-VQA, objective: cf_vqa}
      - {label: GGE, objective: gge}
      - {label: AdaVQA, objective: adavqa}
      - {label: D-VQA, objective: d_vqa}
      - {label: LP-Focal}
      - {label: GenB, objective: genb}
      - {label: RMLVQA, objective: rmlvqa}
      - {label: Logit adjustment, gamma: 0, inference: logit_adjustment}
      - {label: Prior adaptation, gamma: 0, inference: prior_adaptation}
  tail:
    caption: The same runs on the test questions whose answer is rare for their type.
    scored_on: tail
    metrics: overall
    rows: *methods
