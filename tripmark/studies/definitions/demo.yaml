title: The demo beside the paper's recipe
set:
  # The demo's watermark, so that the three runs differ in fine-tuning alone.
  demo.watermarks.stegastamp.training.psnr: 31.1
  demo.distorted_rows: 100
runs:
  With cross-noising: {preset: paper, finetune.cross_noising: 0.5, demo.distorted_rows: 200}
  The paper's recipe, as written: {preset: paper, protocol: text}
  The paper's recipe, as coded: {preset: paper, protocol: code}
tables:
  The trigger: [specificity.asr, specificity.ear, specificity.wrong_key, specificity.mse]
  Watermark: [
    quality.psnr, quality.ssim, quality.bit_accuracy, latent_residual.mean,
    latent_residual.white_noise,
  ]
  Clean edits: [
    utility.clip_dir, utility.change.clip_dir, utility.shuffled.clip_dir, utility.edit_psnr,
    utility.change.edit_psnr,
  ]
  Under distortion: [
    robustness.mean.asr, robustness.mean.ear, robustness.rotation.asr, robustness.resized_crop.asr,
    robustness.erasing.asr, robustness.brightness.asr, robustness.contrast.asr,
    robustness.jpeg.asr, robustness.blur.asr, robustness.noise.asr,
  ]
chart: {x: label, y: [specificity.asr, robustness.mean.asr, utility.change.edit_psnr]}
