source: each method's paper or README, in part through the tables of Lao 2023, Wen et al. 2021 and Duong et al. 2026
questions: 658111
settings: null  # no difference is shown: the papers use other answer lists, tokenizers and epoch selection

rows:
  SCR: {note: a wider UpDn}
  SSL: {accuracy: simple, note: "a wider UpDn, best test epoch"}
  LangAtt: {note: its threshold chosen on test}
  CSS on words: {note: best test epoch}
  CSS: {note: best test epoch}
  CF-VQA: {note: "another UpDn, with a pretrained question encoder"}
  GGE: {note: best test epoch}
  AdaVQA: {note: "best test epoch, answers counted with test"}
  D-VQA: {accuracy: simple, note: "a wider UpDn, best test epoch"}
  GenB: {note: best test epoch}
  RMLVQA: {note: answers counted with test}

defaults:
  split.kind: vqa_cp_v2

numbers:
  - {where: {label: UpDn}, overall: 39.74, yes_no: 42.27, number: 11.93, other: 46.05}
  - {where: {label: Cross-entropy}, overall: 40.56, yes_no: 41.75, number: 12.3, other: 47.7}
  - {where: {label: AdvReg}, overall: 41.17, yes_no: 65.49, number: 15.48, other: 35.48}
  - {where: {label: RUBi}, overall: 44.23, yes_no: 67.05, number: 17.48, other: 39.61}
  - {where: {label: LM+H}, overall: 52.01, yes_no: 72.58, number: 31.12, other: 46.97}
  - {where: {label: AttAlign}, overall: 39.37, yes_no: 43.02, number: 11.89, other: 45.0}
  - {where: {label: HINT}, overall: 46.73, yes_no: 67.27, number: 10.61, other: 45.88}
  - {where: {label: SCR}, overall: 49.45, yes_no: 72.36, number: 10.93, other: 48.02}
  - {where: {label: SSL}, overall: 57.59, yes_no: 86.53, number: 29.87, other: 50.03}
  - {where: {label: LangAtt}, overall: 48.87, yes_no: 70.99, number: 18.72, other: 45.57}
  - {where: {label: CSS on words}, overall: 56.66, yes_no: 80.82, number: 45.83, other: 46.98}
  - {where: {label: CSS}, overall: 58.95, yes_no: 84.37, number: 49.42, other: 48.21}
  - {where: {label: CF-VQA}, overall: 53.55, yes_no: 91.15, number: 13.03, other: 44.97}
  - {where: {label: GGE}, overall: 57.32, yes_no: 87.04, number: 27.75, other: 49.59}
  - {where: {label: AdaVQA}, overall: 54.67, yes_no: 72.47, number: 53.81, other: 45.58}
  - {where: {label: D-VQA}, overall: 61.91, yes_no: 88.93, number: 52.32, other: 50.39}
  - {where: {label: LP-Focal}, overall: 58.45, yes_no: 88.34, number: 34.67, other: 49.32}
  - {where: {label: GenB}, overall: 59.15, yes_no: 88.03, number: 40.05, other: 49.25}
  - {where: {label: RMLVQA}, overall: 60.41, yes_no: 89.98, number: 45.96, other: 48.74}
