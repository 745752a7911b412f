title: Several triggers
set:
  finetune.cross_noising: 0.0
  distorted_rows: 1  # Distorted inputs are most of the sampling, and are not reported here.
  demo.finetune.epochs: 10  # Four triggers need more epochs than the default.
runs:
  1 trigger: {triggers: 1}
  2 triggers: {triggers: 2}
  4 triggers: {triggers: 4}
tables:
  Specificity (Fig. S.1): [
    specificity.asr, specificity.ear, specificity.wrong_target,
    specificity.asr_by_key.0, specificity.asr_by_key.1,
    specificity.asr_by_key.2, specificity.asr_by_key.3,
  ]
chart: {x: triggers, y: [specificity.asr, specificity.ear]}
