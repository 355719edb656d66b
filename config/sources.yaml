# The files that vqaflow downloads if they are missing from data_dir. The hosts are tried in order.
# The data's authors publish no checksums, so these are the checksums that other projects pin.
files:
  v2_Questions_Train_mscoco.zip:
    hosts: &vqa
      - https://s3.amazonaws.com/cvmlp/vqa/mscoco/vqa/
      - https://cvmlp.s3.amazonaws.com/vqa/mscoco/vqa/
    bytes: 7239401
    sha256: [05a64b6e2582d06d7585f5429674a9a33851878be1bff9f8668cdcf792df611e]
  v2_Questions_Val_mscoco.zip:
    hosts: *vqa
    bytes: 3494929
    sha256: [e71f6c5c3e97a51d050f28243e262b28cd0c48d11a6b4632d769d30d3f93222a]
  v2_Questions_Test_mscoco.zip:
    hosts: *vqa
    bytes: 9000000  # an estimate
    sha256: [982e2e687a86514b78ea83af356d151976c5e3fb4168a29ca543610574082ad7]
  v2_Annotations_Train_mscoco.zip:
    hosts: *vqa
    bytes: 21708861
    sha256: [fb101bcefe91422c543c2bb6d70af11eb3119d0ff745ae283d09acdf66250853]
  v2_Annotations_Val_mscoco.zip:
    hosts: *vqa
    bytes: 10518930
    sha256: [0caae7c8d1dafd852727f5ac046bc1efca9b72026bd6ffa34fc489f3a7b3291e]

  train2014.zip:
    hosts: &coco
      - https://s3.amazonaws.com/images.cocodataset.org/zips/
      - http://images.cocodataset.org/zips/
    bytes: 13510573713
    sha256: [ede4087e640bddba550e090eae701092534b554b42b05ac33f0300b984b31775]
  val2014.zip:
    hosts: *coco
    bytes: 6645013297
    sha256: [fe9be816052049c34717e077d9e34aa60814a55679f804cd043e3cbee3b9fde0]
  test2015.zip:  # no checksum is known, so the CRC of every archive member is verified instead
    hosts: *coco
    bytes: 13300000000  # an estimate

  glove.6B.zip:  # the two official copies differ by a few bytes
    hosts:
      - https://huggingface.co/stanfordnlp/glove/resolve/1db2080b2d94def6e5b0386a523102f9d8849e9d/
      - https://downloads.cs.stanford.edu/nlp/data/
    bytes: 862182753
    sha256:
      - 6471382cdd837544bf3ac72497a38715e845897d265b2b424b4761832009c837
      - 617afb2fe6cbd085c235baf7a465b96f4112bd7f7ccb2b2cbd649fed9cbcf2fb

  qid2type_cpv2.json:  # the ids of VQA-CP v2's test questions
    hosts:
      - https://raw.githubusercontent.com/yanxinzju/CSS-VQA/da1cc1ddec2fbd9d66a62d6dc547427194ed8c78/util/
    bytes: 4900000  # an estimate
    git_blob: fc54787ca19616270e474e7a0365f7763e951e47
    advice: >-
      The official VQA-CP v2 needs this list of its test questions, or its own four files
      (vqacp_v2_{train,test}_{questions,annotations}.json) in data_dir. To use a re-split that is
      not the official one, set split.kind to changing_priors.

# The hosts of individual images, for a study on a subset of the images.
photos:
  - https://s3.amazonaws.com/images.cocodataset.org/
  - http://images.cocodataset.org/

# The expected question counts of a rebuilt VQA-CP v2 split.
vqa_cp_v2: {train: 438183, test: 219928}
