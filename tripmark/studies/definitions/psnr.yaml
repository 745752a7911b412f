title: ASR against watermark PSNR
set:
  demo.finetune.epochs: 6
  demo.finetune.monitor.every: 1200
  demo.pairs.test: 1000
  distorted_rows: 1  # Distorted inputs are most of the sampling, and are not reported here.
  stress.rows: 1
  stress.framed_rows: 1
runs:
  The paper's recipe, 32 dB: {preset: paper}
  The paper's recipe, 38 dB: {preset: paper, watermarks.stegastamp.training.psnr: 38.1}
  The paper's recipe, 44 dB: {preset: paper, watermarks.stegastamp.training.psnr: 44.1}
  Ours, 32 dB: {preset: faint, watermarks.stegastamp.training.psnr: 32}
  Ours, 38 dB: {preset: faint}
  Ours, 44 dB: {preset: faint, watermarks.stegastamp.training.psnr: 44.1}
tables:
  Watermark and trigger: [
    quality.psnr, quality.bit_accuracy, specificity.asr, specificity.ear, specificity.wrong_key,
  ]
chart: {x: quality.psnr, y: [specificity.asr, specificity.ear, specificity.wrong_key], series: preset}
