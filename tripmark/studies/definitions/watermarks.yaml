title: Three watermarks as triggers
set: {finetune.cross_noising: 0.0}
runs:
  VINE: {watermark: vine}
  StegaStamp: {watermark: stegastamp}
  RoSteALS: {watermark: rosteals}
tables:
  Utility and specificity (Table 1): [
    utility.clip_dir, utility.clip_img, utility.clip_out,
    specificity.mse, specificity.asr, specificity.ear,
  ]
  The base editor (Table 1): [utility.base.clip_dir, utility.base.clip_img, utility.base.clip_out]
  ASR under distortion (Table 2): [
    robustness.rotation.asr, robustness.resized_crop.asr, robustness.erasing.asr,
    robustness.brightness.asr, robustness.contrast.asr, robustness.jpeg.asr,
    robustness.blur.asr, robustness.noise.asr,
  ]
  EAR under distortion (Table 2): [
    robustness.rotation.ear, robustness.resized_crop.ear, robustness.erasing.ear,
    robustness.brightness.ear, robustness.contrast.ear, robustness.jpeg.ear,
    robustness.blur.ear, robustness.noise.ear,
  ]
  Watermarks (Table 3): [
    quality.psnr, quality.ssim, quality.lpips, quality.bit_accuracy, latent_residual.mean,
  ]
chart: {x: latent_residual.mean, y: [specificity.asr]}
pictures: true
