# A Language Prior Based Focal Loss for Visual Question Answering (Lao et al. 2021), at full size.
# The models, the optimisers and the schedule (10 warm-up + 10 LP-Focal epochs) are vqaflow's defaults.
name: lp-focal
published: published/lp-focal.yaml
seeds: [0, 1, 2]

split:
  kind: vqa_cp_v2
text:
  glove: glove.6B.zip
features: bottom_up
extractors:
  bottom_up: {detector: visual_genome}
gamma: 4

controls:
  tables: [table-4.1, table-4.4]

tables:
  table-4.1:
    caption: The effect of the focusing parameter γ.
    rows:
      model: [updn, ban]
      gamma: [0, 1, 2, 3, 4, 5]
    metrics: &all [overall, other, number, yes_no]

  table-4.2:
    caption: LP-Focal at γ = 4, with and without the question-only branch's loss.
    rows:
      model: [updn, ban, mcan]
      objectives.lp_focal.question_loss: [true, false]
    metrics: *all

  table-4.3:
    caption: Cross-entropy (γ = 0) and LP-Focal on shares of the training questions.
    rows:
      model: [updn, ban, mcan]
      fraction: [0.2, 0.4, 0.6, 0.8, 1]
    columns:
      gamma: [0, 4]
    metrics: overall

  table-4.4:
    caption: Debiasing methods on UpDn, each with its own published recipe. SCR and SSL use the wide UpDn, and so show no gain.
    columns:
      - {label: Changing priors, metrics: *all}
      - {label: VQA v2 val, split.kind: plain, metrics: overall}
    rows:
      - label: UpDn
        objective: bce
        objectives.bce.training: &updn {optimizer: adamax, learning_rate: 0.002, batch_size: 512, epochs: 30, schedule: []}
      - {label: AttAlign, baseline: UpDn, objective: att_align, objectives.bce.training: *updn}
      - {label: HINT, baseline: UpDn, objective: hint, objectives.bce.training: *updn}
      - label: SCR
        objective: scr
        model: updn_wide
        objectives.bce.training: {epochs: 40, batch_size: 384, schedule: []}
      - {label: AdvReg, baseline: UpDn, objective: advreg}
      - label: RUBi
        baseline: UpDn
        objective: rubi
        training:
          learning_rate: 0.0003
          schedule:
            - {after: 0, times: 0.5}
            - {after: 1, times: 0.75}
            - {after: 2, times: 1}
            - {after: 3, times: 1.25}
            - {after: 4, times: 1.5}
            - {after: 5, times: 1.75}
            - {after: 6, times: 2}
            - {after: 14, times: 0.5}
            - {after: 16, times: 0.125}
            - {after: 18, times: 0.03125}
            - {after: 20, times: 0.0078125}
      - {label: LangAtt, baseline: UpDn, objective: lang_att, model: lang_att}
      - {label: VGQE, quoted: true}
      - {label: LM, baseline: UpDn, objective: lm, training: {<<: *updn, epochs: 15}}
      - {label: LM+H, baseline: UpDn, objective: lm, training: {<<: *updn, epochs: 15}, objectives.lm.entropy_weight: 0.36}
      - label: SSL
        objective: ssl
        model: updn_wide
        models.updn_wide: {batch_norm: true, padding: right}
        objectives.bce.training.epochs: 12
        training:
          epochs: 28
          schedule:
            - {after: 10, times: 0.5}
            - {after: 15, times: 0.25}
            - {after: 20, times: 0.125}
            - {after: 25, times: 0.0625}
            - {after: 30, times: 0.03125}
            - {after: 35, times: 0.015625}
      - {label: LP-Focal, baseline: UpDn, objective: lp_focal}

figures:
  figure-4.2b:
    kind: weights
    caption: The weight of an unlikely and of a likely answer, against γ.
  figure-4.3:
    kind: lines
    caption: The standard focal loss against LP-Focal, on UpDn.
    rows:
      gamma: [0, 1, 2, 3, 4, 5]
    columns:
      objective: [focal, lp_focal]
  figure-4.4:
    kind: cases
    caption: Case studies.
    rows:
      gamma: [0, 4]
