# A small question-only (blind) UpDn on three changing-priors splits of VQA v2. It is small enough for a CPU.
name: blind

blind: true
split:
  kind: changing_priors

gamma: 4
branch_hidden: 96
text:
  word_width: 96
models:
  updn: {hidden: 96}

tables:
  main:
    caption: A blind UpDn with cross-entropy (γ = 0) and with LP-Focal.
    rows:
      split.seed: [0, 1, 2]
      gamma: [0, 4]
