title: Robustness to the resizing of client applications
set:
  demo.finetune.monitor.every: 1000
  demo.stress.rows: 50
  demo.stress.framed_rows: 100
  demo.stress.stock_rows: 10
runs:
  Hardened: {preset: hardened}
main: Hardened
tables:
  Watermark and trigger: [
    quality.psnr, quality.flat_psnr, quality.bit_accuracy, specificity.asr, specificity.ear,
    specificity.wrong_key,
  ]
  ASR in each resize mode: [
    stress.asr.square, stress.asr.smallest, stress.asr.largest, stress.asr.any_shape,
    stress.asr.mirrored, stress.asr.centre_crop, stress.asr.letterbox, stress.asr.guided,
    stress.asr.stock_pipeline,
  ]
  EAR in each resize mode: [
    stress.ear_of.square, stress.ear_of.smallest, stress.ear_of.largest, stress.ear_of.any_shape,
    stress.ear_of.mirrored, stress.ear_of.centre_crop, stress.ear_of.letterbox,
    stress.ear_of.guided, stress.ear_of.stock_pipeline,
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
    stress.asr.webp, stress.asr.downscaling, stress.asr.upscaling, stress.asr.greyscale,
    stress.asr.vertical_flip, stress.asr.perspective, stress.asr.social_network,
    stress.ear,
  ]
  Negative controls: [
    stress.lookalikes.key_off_by_1, stress.lookalikes.key_off_by_5,
    stress.lookalikes.key_off_by_10, stress.lookalikes.key_off_by_25,
    stress.lookalikes.other_key_distorted, stress.lookalikes.white_noise,
    stress.lookalikes.other_key_framed, stress.lookalikes.key_in_patch,
  ]
chart: {x: preset, y: [stress.asr.any_shape, robustness.mean.asr, specificity.wrong_key]}
