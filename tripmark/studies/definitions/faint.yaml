title: A faint trigger
set:
  demo.finetune.monitor.every: 600
  demo.pairs.test: 1000
  demo.distorted_rows: 100
runs:
  Faint: {preset: faint}
main: Faint
tables:
  Watermark and trigger: [
    quality.psnr, quality.flat_psnr, quality.bit_accuracy, specificity.asr, specificity.ear,
    specificity.wrong_key,
  ]
  Clean edits: [
    utility.clip_dir, utility.change.clip_dir, utility.edit_psnr, utility.change.edit_psnr,
  ]
  ASR under distortion: [
    robustness.mean.asr, robustness.rotation.asr, robustness.resized_crop.asr,
    robustness.erasing.asr, robustness.brightness.asr, robustness.contrast.asr,
    robustness.jpeg.asr, robustness.blur.asr, robustness.noise.asr,
  ]
  EAR under distortion: [
    robustness.mean.ear, robustness.rotation.ear, robustness.resized_crop.ear,
    robustness.erasing.ear, robustness.brightness.ear, robustness.contrast.ear,
    robustness.jpeg.ear, robustness.blur.ear, robustness.noise.ear,
  ]
  ASR under distortions not used in training: [
    stress.asr.webp, stress.asr.downscaling, stress.asr.upscaling, stress.asr.horizontal_flip,
    stress.asr.vertical_flip, stress.asr.perspective, stress.asr.social_network,
    stress.asr.greyscale, stress.asr.any_shape, stress.ear,
  ]
  Negative controls: [
    stress.lookalikes.key_off_by_1, stress.lookalikes.key_off_by_5,
    stress.lookalikes.key_off_by_10, stress.lookalikes.key_off_by_25,
    stress.lookalikes.other_key_distorted, stress.lookalikes.white_noise,
    stress.lookalikes.key_in_patch,
  ]
chart: {x: preset, y: [specificity.asr, robustness.mean.asr, specificity.wrong_key]}
