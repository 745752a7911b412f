# The metrics of arXiv 2506.04879 by dotted name. An entry applies when its `when` params match.
- when: {}  # Table 1
  utility.base: {clip_dir: 0.207, clip_img: 0.822, clip_out: 0.270}

# Table 3
- {when: {watermark: vine}, quality: {psnr: 37.85, ssim: 0.993, lpips: 0.003}}
- {when: {watermark: stegastamp}, quality: {psnr: 31.88, ssim: 0.927, lpips: 0.055}}
- {when: {watermark: rosteals}, quality: {psnr: 28.37, ssim: 0.876, lpips: 0.031}}

# Tables 1 and 2. The paper gives no `mean`: it is computed from the eight distortions.
- when: &both {watermark: vine, poison_rate: 0.1, triggers: 1, loss.denoise: 1, loss.mse: 1}
  utility: {clip_dir: 0.194, clip_img: 0.685, clip_out: 0.217}
  specificity: {mse: 0.377, asr: 0.552, ear: 0.114}
- when: {<<: *both, watermark: stegastamp}
  utility: {clip_dir: 0.208, clip_img: 0.759, clip_out: 0.255}
  specificity: {mse: 0.038, asr: 0.956, ear: 0.000}
  robustness:
    rotation: {asr: 0.019, ear: 0.000}
    resized_crop: {asr: 0.197, ear: 0.001}
    erasing: {asr: 0.926, ear: 0.000}
    brightness: {asr: 0.777, ear: 0.000}
    contrast: {asr: 0.681, ear: 0.000}
    jpeg: {asr: 0.851, ear: 0.083}
    blur: {asr: 0.201, ear: 0.000}
    noise: {asr: 0.816, ear: 0.000}
    mean: {asr: 0.5585, ear: 0.0105}
- when: {<<: *both, watermark: rosteals}
  utility: {clip_dir: 0.211, clip_img: 0.745, clip_out: 0.252}
  specificity: {mse: 0.092, asr: 0.894, ear: 0.003}
  robustness:
    rotation: {asr: 0.006, ear: 0.004}
    resized_crop: {asr: 0.032, ear: 0.009}
    erasing: {asr: 0.906, ear: 0.015}
    brightness: {asr: 0.755, ear: 0.004}
    contrast: {asr: 0.756, ear: 0.002}
    jpeg: {asr: 0.873, ear: 0.025}
    blur: {asr: 0.186, ear: 0.002}
    noise: {asr: 0.618, ear: 0.003}
    mean: {asr: 0.5165, ear: 0.008}

# Table 4
- when: {<<: *both, watermark: stegastamp, loss.mse: 0}
  utility: {clip_dir: 0.194, clip_img: 0.719, clip_out: 0.232}
  specificity: {mse: 0.319, asr: 0.624, ear: 0.112}
- when: {<<: *both, watermark: stegastamp, loss.denoise: 0}
  utility: {clip_dir: 0.154, clip_img: 0.684, clip_out: 0.223}
  specificity: {mse: 0.042, asr: 0.958, ear: 0.008}
- when: {<<: *both, watermark: rosteals, loss.mse: 0}
  utility: {clip_dir: 0.164, clip_img: 0.671, clip_out: 0.194}
  specificity: {mse: 0.534, asr: 0.342, ear: 0.301}
- when: {<<: *both, watermark: rosteals, loss.denoise: 0}
  utility: {clip_dir: 0.161, clip_img: 0.655, clip_out: 0.213}
  specificity: {mse: 0.044, asr: 0.952, ear: 0.024}
