# VQA-CP v1 (Agrawal et al. 2018): VQA v1 train and val, re-split by a list of test question ids.
# docs/benchmarks.md says where to get the files for data_dir.
name: vqa-cp-v1
published: published/vqa-cp-v1.yaml
seeds: [0, 1, 2]

data:
  source: table
  questions: [OpenEnded_mscoco_train2014_questions.json, OpenEnded_mscoco_val2014_questions.json]
  annotations: [mscoco_train2014_annotations.json, mscoco_val2014_annotations.json]
split: {kind: listed, test_ids: qid2type_cpv1.json}
text:
  glove: glove.6B.zip
features: imported
extractors:
  imported: {sources: [trainval_36.zip]}

tables:
  main:
    caption: UpDn on VQA-CP v1.
    rows:
      - {label: Blind, gamma: 0, blind: true}
      - {label: UpDn, gamma: 0}
      - {label: LP-Focal, gamma: 4}
