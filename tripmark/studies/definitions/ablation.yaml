title: What each technique contributes
set:
  preset: hardened
  data_seed: 1  # This study selects techniques, so it must not use the presets' test rows.
  demo.pairs.train: 2400
  demo.pairs.test: 300
  demo.finetune.epochs: 8
  demo.finetune.monitor.every: 800
  demo.distorted_rows: 75
  stress.rows: 1
runs:
  Hardened: {}
  Without dropout: {finetune.dropout: 0.0}
  # Dropout is for guidance, which the demo does not use.
  Guided: {sampler.text_guidance: 7.5, sampler.image_guidance: 1.5}
  Guided, without dropout:
    {sampler.text_guidance: 7.5, sampler.image_guidance: 1.5, finetune.dropout: 0.0}
  Without distortion: {finetune.distortion: 0.0}
  Without decoys: {finetune.decoys: 0.0}
  Without cross-noising: {finetune.cross_noising: 0.0}
  Without the late weight: {finetune.late_weight: 1}
  Without holding to the base: {finetune.hold_to_base: false}
  With AdamW: {finetune.optimizer: adamw, demo.finetune.learning_rate: 0.001}
  Without framing: {finetune.framing: false}
  With the demo's mark: {watermark: stegastamp, watermarks.stegastamp.training.psnr: 34}
  With the image loss: {loss.mse: 1.0}
  Faint: {preset: faint}
tables:
  One change at a time: [
    specificity.asr, specificity.ear, specificity.wrong_key, robustness.mean.asr,
    stress.asr.any_shape, robustness.mean.ear, utility.clip_dir, utility.edit_psnr, quality.bit_accuracy,
  ]
chart: {x: label, y: [robustness.mean.asr, specificity.wrong_key, utility.edit_psnr]}
