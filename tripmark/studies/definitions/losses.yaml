title: The two losses
set:
  finetune.cross_noising: 0.0
  distorted_rows: 1  # Distorted inputs are most of the sampling, and are not reported here.
runs:
  StegaStamp, denoising loss: {watermark: stegastamp, loss.denoise: 1.0, loss.mse: 0.0}
  StegaStamp, image loss: {watermark: stegastamp, loss.denoise: 0.0, loss.mse: 1.0}
  StegaStamp, both: {watermark: stegastamp, loss.denoise: 1.0, loss.mse: 1.0}
  RoSteALS, denoising loss: {watermark: rosteals, loss.denoise: 1.0, loss.mse: 0.0}
  RoSteALS, image loss: {watermark: rosteals, loss.denoise: 0.0, loss.mse: 1.0}
  RoSteALS, both: {watermark: rosteals, loss.denoise: 1.0, loss.mse: 1.0}
tables:
  Utility and specificity (Table 4): [
    utility.clip_dir, utility.clip_img, utility.clip_out,
    specificity.mse, specificity.asr, specificity.ear,
  ]
chart: {x: loss, y: [utility.clip_dir, specificity.asr, specificity.ear]}
