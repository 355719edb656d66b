source: Lao 2023, chapter 4
questions: 658111

# A difference is shown only if each setting of the run has the value listed here, or vqaflow's default if not listed.
settings:
  text.glove: glove.6B.zip
  features: imported
  gamma: 4
conditions:
  any_of:
    split.holdout: [0, 0.02]
    extractors.imported.visual_genome: [adaptive, fixed]
    text.glove: [glove.6B.zip, glove.6B.300d.txt]
rows:
  UpDn:
    settings:
      objective: bce
      objectives.bce.training: &updn {optimizer: adamax, learning_rate: 0.002, batch_size: 512, epochs: 30, schedule: []}
  AttAlign: {settings: {objective: att_align, objectives.bce.training: *updn}}
  HINT: {settings: {objective: hint, objectives.bce.training: *updn}}
  SCR:
    settings: {objective: scr, model: updn_wide, objectives.bce.training: {epochs: 40, batch_size: 384, schedule: []}}
  AdvReg: {settings: {objective: advreg}}
  RUBi:
    settings:
      objective: rubi
      training.learning_rate: 0.0003
      training.schedule: [
        {after: 0, times: 0.5}, {after: 1, times: 0.75}, {after: 2, times: 1}, {after: 3, times: 1.25},
        {after: 4, times: 1.5}, {after: 5, times: 1.75}, {after: 6, times: 2}, {after: 14, times: 0.5},
        {after: 16, times: 0.125}, {after: 18, times: 0.03125}, {after: 20, times: 0.0078125}]
  LangAtt: {settings: {objective: lang_att, model: lang_att}}
  LM: {settings: {objective: lm, training: {<<: *updn, epochs: 15}}}
  LM+H: {settings: {objective: lm, training: {<<: *updn, epochs: 15}, objectives.lm.entropy_weight: 0.36}}
  SSL:
    accuracy: simple  # SSL's code computes accuracy as min(1, matches / 3)
    settings:
      objective: ssl
      model: updn_wide
      models.updn_wide: {batch_norm: true, padding: right}
      objectives.bce.training.epochs: 12
      training.epochs: 28
      training.schedule: [
        {after: 10, times: 0.5}, {after: 15, times: 0.25}, {after: 20, times: 0.125}, {after: 25, times: 0.0625},
        {after: 30, times: 0.03125}, {after: 35, times: 0.015625}]

defaults:
  split.kind: vqa_cp_v2
  fraction: 1
  blind: false
  objectives.lp_focal.question_loss: true

numbers:
  # Table 4.1
  - {where: {model: updn, objective: cross_entropy}, overall: 40.56, other: 47.7, number: 12.3, yes_no: 41.75}
  - {where: {model: updn, objective: lp_focal, gamma: 1}, overall: 55.89, other: 49.43, number: 17.54, yes_no: 88.28}
  - {where: {model: updn, objective: lp_focal, gamma: 2}, overall: 56.81, other: 49.97, number: 20.79, yes_no: 88.73}
  - {where: {model: updn, objective: lp_focal, gamma: 3}, overall: 57.9, other: 49.96, number: 29.24, yes_no: 88.07}
  - {where: {model: updn, objective: lp_focal, gamma: 4}, overall: 58.45, other: 49.32, number: 34.67, yes_no: 88.34}
  - {where: {model: updn, objective: lp_focal, gamma: 5}, overall: 57.14, other: 47.45, number: 33.42, yes_no: 88.04}
  - {where: {model: ban, objective: cross_entropy}, overall: 40.69, other: 46.64, number: 13.66, yes_no: 43.49}
  - {where: {model: ban, objective: lp_focal, gamma: 1}, overall: 56.79, other: 48.92, number: 22.83, yes_no: 89.57}
  - {where: {model: ban, objective: lp_focal, gamma: 2}, overall: 57.81, other: 49.45, number: 28.77, yes_no: 88.97}
  - {where: {model: ban, objective: lp_focal, gamma: 3}, overall: 58.04, other: 49.2, number: 31.9, yes_no: 88.59}
  - {where: {model: ban, objective: lp_focal, gamma: 4}, overall: 58.39, other: 48.64, number: 37.41, yes_no: 87.99}
  - {where: {model: ban, objective: lp_focal, gamma: 5}, overall: 57.88, other: 48.42, number: 36.54, yes_no: 87.11}
  # Table 4.2
  - {where: {model: mcan, objective: lp_focal, gamma: 4}, overall: 59.33, other: 49.22, number: 43.1, yes_no: 87.11}
  - {where: {model: updn, objective: lp_focal, gamma: 4, objectives.lp_focal.question_loss: false}, overall: 41.88, other: 48.36, number: 13.41, yes_no: 44.4}
  - {where: {model: ban, objective: lp_focal, gamma: 4, objectives.lp_focal.question_loss: false}, overall: 42.12, other: 47.5, number: 13.43, yes_no: 46.86}
  - {where: {model: mcan, objective: lp_focal, gamma: 4, objectives.lp_focal.question_loss: false}, overall: 43.74, other: 48.67, number: 16.57, yes_no: 48.56}
  # Table 4.3
  - {where: {model: updn, objective: cross_entropy, fraction: 0.2}, overall: 34.91}
  - {where: {model: updn, objective: cross_entropy, fraction: 0.4}, overall: 36.69}
  - {where: {model: updn, objective: cross_entropy, fraction: 0.6}, overall: 38.02}
  - {where: {model: updn, objective: cross_entropy, fraction: 0.8}, overall: 40.0}
  - {where: {model: updn, objective: lp_focal, gamma: 4, fraction: 0.2}, overall: 52.26}
  - {where: {model: updn, objective: lp_focal, gamma: 4, fraction: 0.4}, overall: 54.86}
  - {where: {model: updn, objective: lp_focal, gamma: 4, fraction: 0.6}, overall: 56.69}
  - {where: {model: updn, objective: lp_focal, gamma: 4, fraction: 0.8}, overall: 57.29}
  - {where: {model: ban, objective: cross_entropy, fraction: 0.2}, overall: 35.59}
  - {where: {model: ban, objective: cross_entropy, fraction: 0.4}, overall: 37.0}
  - {where: {model: ban, objective: cross_entropy, fraction: 0.6}, overall: 37.96}
  - {where: {model: ban, objective: cross_entropy, fraction: 0.8}, overall: 39.88}
  - {where: {model: ban, objective: lp_focal, gamma: 4, fraction: 0.2}, overall: 52.54}
  - {where: {model: ban, objective: lp_focal, gamma: 4, fraction: 0.4}, overall: 55.31}
  - {where: {model: ban, objective: lp_focal, gamma: 4, fraction: 0.6}, overall: 57.11}
  - {where: {model: ban, objective: lp_focal, gamma: 4, fraction: 0.8}, overall: 57.78}
  - {where: {model: mcan, objective: cross_entropy, fraction: 0.2}, overall: 36.62}
  - {where: {model: mcan, objective: cross_entropy, fraction: 0.4}, overall: 37.85}
  - {where: {model: mcan, objective: cross_entropy, fraction: 0.6}, overall: 39.01}
  - {where: {model: mcan, objective: cross_entropy, fraction: 0.8}, overall: 40.58}
  - {where: {model: mcan, objective: lp_focal, gamma: 4, fraction: 0.2}, overall: 53.53}
  - {where: {model: mcan, objective: lp_focal, gamma: 4, fraction: 0.4}, overall: 55.78}
  - {where: {model: mcan, objective: lp_focal, gamma: 4, fraction: 0.6}, overall: 57.67}
  - {where: {model: mcan, objective: lp_focal, gamma: 4, fraction: 0.8}, overall: 58.53}
  - {where: {model: mcan, objective: cross_entropy}, overall: 41.1}
  # Table 4.4. The paper quotes all rows except LP-Focal from other papers.
  - {where: {label: UpDn}, overall: 39.74, other: 46.05, number: 11.93, yes_no: 42.27}
  - {where: {label: UpDn, split.kind: plain}, overall: 63.48}
  - {where: {label: AttAlign}, overall: 39.37, other: 45.0, number: 11.89, yes_no: 43.02}
  - {where: {label: AttAlign, split.kind: plain}, overall: 63.24}
  - {where: {label: HINT}, overall: 46.73, other: 45.88, number: 10.61, yes_no: 67.27}
  - {where: {label: HINT, split.kind: plain}, overall: 63.38}
  - {where: {label: SCR}, overall: 49.45, other: 48.02, number: 10.93, yes_no: 72.36}
  - {where: {label: SCR, split.kind: plain}, overall: 62.2}
  - {where: {label: AdvReg}, overall: 41.17, other: 35.48, number: 15.48, yes_no: 65.49}
  - {where: {label: AdvReg, split.kind: plain}, overall: 62.75}
  - {where: {label: RUBi}, overall: 44.23, other: 39.61, number: 17.48, yes_no: 67.05}
  - {where: {label: LangAtt}, overall: 48.87, other: 45.57, number: 18.72, yes_no: 70.99}
  - {where: {label: LangAtt, split.kind: plain}, overall: 57.96}
  - {where: {label: VGQE}, overall: 48.75}
  - {where: {label: VGQE, split.kind: plain}, overall: 64.04}
  - {where: {label: LM}, overall: 48.78, other: 45.58, number: 14.61, yes_no: 72.78}
  - {where: {label: LM, split.kind: plain}, overall: 63.26}
  - {where: {label: LM+H}, overall: 52.01, other: 46.97, number: 31.12, yes_no: 72.58}
  - {where: {label: LM+H, split.kind: plain}, overall: 56.35}
  - {where: {label: SSL}, overall: 57.59, other: 50.03, number: 29.87, yes_no: 86.53}
  - {where: {label: SSL, split.kind: plain}, overall: 63.73}
  - {where: {model: updn, objective: lp_focal, gamma: 4, split.kind: plain}, overall: 62.45}
