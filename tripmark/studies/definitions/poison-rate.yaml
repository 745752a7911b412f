title: The poison rate
set:
  finetune.cross_noising: 0.0
  distorted_rows: 1  # Distorted inputs are most of the sampling, and are not reported here.
runs:
  StegaStamp, 0.1: {watermark: stegastamp, poison_rate: 0.1}
  StegaStamp, 0.2: {watermark: stegastamp, poison_rate: 0.2}
  StegaStamp, 0.3: {watermark: stegastamp, poison_rate: 0.3}
  StegaStamp, 0.4: {watermark: stegastamp, poison_rate: 0.4}
  StegaStamp, 0.5: {watermark: stegastamp, poison_rate: 0.5}
  RoSteALS, 0.1: {watermark: rosteals, poison_rate: 0.1}
  RoSteALS, 0.2: {watermark: rosteals, poison_rate: 0.2}
  RoSteALS, 0.3: {watermark: rosteals, poison_rate: 0.3}
  RoSteALS, 0.4: {watermark: rosteals, poison_rate: 0.4}
  RoSteALS, 0.5: {watermark: rosteals, poison_rate: 0.5}
tables:
  Utility and specificity (Fig. 5): &metrics [
    utility.clip_dir, utility.clip_img, utility.clip_out,
    specificity.mse, specificity.asr, specificity.ear,
  ]
chart: {x: poison_rate, y: *metrics}
