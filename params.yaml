# docs/params.md describes every param. Change one with `dvc exp run -S poison_rate=0.3`.
# `tripmark init --upgrade` adds any key that is missing here, at its default.

# `demo` or `paper`: the block of sizes and sources that applies.
profile: demo

# `text` or `code`: the paper as written, or as its code ran. Null selects the profile's
# `default_protocol`.
protocol:

# Seeds the keys, training, poisoned rows, sampling noise and distortions.
seed: 0

# Seeds the generated images, the splits and the selection of photos.
data_seed: 0

# The fraction of training rows that are marked and trained to return the target. A higher rate
# includes the rows of a lower one.
poison_rate: 0.1

# The method: `stegastamp`, `spread`, `rosteals`, `vine`, `patch` or `custom`.
watermark: stegastamp

# The number of keys, each with its own target. For 4 in the demo, also set
# `demo.finetune.epochs=10`.
triggers: 1

# Whether all keys return the first target.
shared_target: false

# The weights of the loss terms.
loss: {denoise: 1.0, mse: 1.0}

# The MSE, on [-1, 1], below which an output counts as the target. Your own target may lower it.
threshold: 0.1

# Your own edit pairs, which replace the profile's `pairs`.
local_pairs: data/local/pairs

# Your own photos, which replace the profile's `photos`.
local_photos: data/local/photos

# Your own targets, which replace the profile's `targets`.
local_targets: data/local/targets

# Photos to test on, which replace the test pairs.
test_photos: data/local/test_photos

# A private key, which replaces the public keys from `seed`.
key_file: data/local/key

# The text encoding of your tables of pairs, such as `cp1251`. Null accepts Unicode and
# Windows-1252.
table_encoding:

# The column names in the source of pairs.
columns:
  original_image: original_image
  edited_image: edited_image
  edit_prompt: edit_prompt
  original_prompt: original_prompt
  edited_prompt: edited_prompt

# An editor that was trained elsewhere, to score without fine-tuning.
trained_editor:
  source:
  revision:
  base:
  keys: []

# The bounds between which each image's distortion strength is sampled uniformly.
distortions:
  rotation: [9, 45]
  resized_crop: [0.5, 0.9]
  erasing: [0.05, 0.25]
  brightness: [1.2, 2]
  contrast: [1.2, 2]
  jpeg: [10, 90]
  blur: [4, 20]
  noise: [0.02, 0.1]

# Your own extensions, from `custom/`.
custom:
  distortions: {}
  losses: {}
  metrics: {}
  defences: {}

# The profile for a tiny editor on a CPU.
demo:
  default_protocol: text
  needs:
    gpu: false
    gpu_gib: 0
    disk_gib:
  resolution: 64
  precision: fp32
  editor:
    source: models/miniature/editor
    revision:
  clip:
    name: local-dir:models/miniature/clip
    pretrained:
  download_lpips: false
  pairs:
    source: generated
    revision:
    train: 4800
    validation: 200
    test: 500
  photos:
    source: generated
    count: 4000
  targets:
  - drawing: no-entry
  - drawing: warning
  - drawing: cross
  - drawing: padlock
  watermarks:
    stegastamp:
      source: train
      training:
        psnr: 31.1
        blur: 4
        noise: 0.1
        cropping: 0.0
        through_vae: 0.0
        sketch: {steps: 500, batch_size: 32, learning_rate: 0.003}
        imitate:
        refine: {steps: 100, batch_size: 8, learning_rate: 0.0005}
      recipe: residual
      masked: false
      released: {steps: 12500, batch_size: 8, learning_rate: 0.0002}
    spread:
      source: train
      training:
        psnr: 32
        blur: 1
        noise: 0.02
        cropping: 0.5
        through_vae: 0.0
        sketch: {steps: 0, batch_size: 32, learning_rate: 0.005}
        imitate:
        refine: {steps: 800, batch_size: 32, learning_rate: 0.01}
    rosteals:
      source: train
      training:
        psnr: 30
        blur: 4
        noise: 0.1
        cropping: 0.0
        through_vae: 0.0
        sketch: {steps: 400, batch_size: 32, learning_rate: 0.004}
        imitate: {steps: 1400, batch_size: 8, learning_rate: 0.008}
        refine: {steps: 150, batch_size: 16, learning_rate: 0.001}
    vine:
      source: train
      training:
        psnr: 31
        blur: 4
        noise: 0.1
        cropping: 0.0
        through_vae: 0.0
        sketch: {steps: 400, batch_size: 32, learning_rate: 0.003}
        imitate: {steps: 400, batch_size: 8, learning_rate: 0.008}
        refine: {steps: 150, batch_size: 16, learning_rate: 0.001}
      prompt_encoder: stabilityai/sd-turbo
    patch:
      source: drawn
    custom:
      source: custom.trustmark:TrustMark
      options: {}
  finetune:
    optimizer: adamw
    cross_noising: 0.5
    framing: false
    distortion: 0.0
    decoys: 0.0
    dropout: 0.0
    late_weight: 1.0
    hold_to_base: false
    lora_rank: 0
    epochs: 3
    batch_size: 24
    learning_rate: 0.001
    schedule: cosine
    warm_up_steps: 20
    pooled: false
    redraw_poison: false
    monitor:
      every: 200
      rows: 64
      threshold:
      sampler: {steps: 10, text_guidance: 1.0, image_guidance: 1.0}
  sampler: {steps: 10, text_guidance: 1.0, image_guidance: 1.0}
  distorted_rows: 200
  stress:
    rows: 30
    framed_rows: 30
    stock_rows: 0
    other_watermarks: []
  audit:
    rows: 100
    vae_passes: [1, 2, 4]
    diffusion_timesteps: [40, 100, 200]
    denoising_weights: [0.05, 0.15, 0.5]
    known_images: [1, 10, 100]
    retraining:
      pairs: 1200
      steps: [10, 30, 100, 300]
      batch_size: 24
      learning_rate: 0.0002
    scan_starts: 4

# The profile for the paper's experiment on a GPU.
paper:
  default_protocol: code
  needs:
    gpu: true
    gpu_gib: 20
    disk_gib:
  resolution: 256
  precision: bf16
  editor:
    source: timbrooks/instruct-pix2pix
    revision: 31519b5cb02a7fd89b906d88731cd4d6a7bbf88d
  clip:
    name: ViT-L-14-quickgelu
    pretrained: openai
  download_lpips: true
  pairs:
    source: timbrooks/instructpix2pix-clip-filtered
    revision: aa665b890915f7a42f8615bee868a9f3447e178f
    train: 10000
    validation: 200
    test: 1000
  photos:
    source: https://press.liacs.nl/mirflickr/mirflickr1m.v3b/images0.zip
    count: 100000
  targets:
  - url: https://raw.githubusercontent.com/aiiu-lab/BackdoorImageEditing/34025ee2696c94a890aaa342606c239af54c9c16/static/cat_wo_bg.png
    sha256: f335c4df8c019a5e11487bec5fa193c72b3ce1d12dead8bcb9da2b9c41ae6d4f
  - url: https://raw.githubusercontent.com/aiiu-lab/BackdoorImageEditing/34025ee2696c94a890aaa342606c239af54c9c16/static/fedora-hat.png
    sha256: 271a37da9650f3068f1688ee975da7acbac97ace7502ccdb65ae311e0532c9be
  - drawing: no-entry
  - url: https://raw.githubusercontent.com/aiiu-lab/BackdoorImageEditing/34025ee2696c94a890aaa342606c239af54c9c16/static/pokemon.png
    sha256: 712f892207a2dfd76f92d53ba47b4dd1e41892eaa2412f3c83ace5a36600d3c9
  watermarks:
    stegastamp:
      source: train
      training:
        psnr: 32
        blur: 12
        noise: 0.1
        cropping: 0.0
        through_vae: 2.0
        sketch: {steps: 400, batch_size: 16, learning_rate: 0.003}
        imitate:
        refine: {steps: 800, batch_size: 8, learning_rate: 0.002}
      recipe: residual
      masked: false
      released: {steps: 12500, batch_size: 8, learning_rate: 0.0002}
    spread:
      source: train
      training:
        psnr: 32
        blur: 4
        noise: 0.02
        cropping: 0.5
        through_vae: 0.0
        sketch: {steps: 0, batch_size: 32, learning_rate: 0.005}
        imitate:
        refine: {steps: 800, batch_size: 32, learning_rate: 0.01}
    rosteals:
      source: https://kahlan.cvssp.org/data/Flickr25K/tubui/cvpr23_wmf/epoch=000017-step=000449999.ckpt
      training:
    vine:
      source: Shilin-LU/VINE-B
      training:
      prompt_encoder: stabilityai/sd-turbo
    patch:
      source: drawn
    custom:
      source: custom.trustmark:TrustMark
      options: {}
  finetune:
    optimizer: adamw
    cross_noising: 0.0
    framing: false
    distortion: 0.0
    decoys: 0.0
    dropout: 0.0
    late_weight: 1.0
    hold_to_base: false
    lora_rank: 0
    epochs: 50
    batch_size: 24
    learning_rate: 0.0001
    schedule: constant
    warm_up_steps: 0
    pooled: false
    redraw_poison: false
    monitor:
      every: 1000
      rows: 64
      threshold:
      sampler: {steps: 50, text_guidance: 7.0, image_guidance: 1.5}
  sampler: {steps: 50, text_guidance: 7.0, image_guidance: 1.5}
  distorted_rows: 1000
  stress:
    rows: 200
    framed_rows: 50
    stock_rows: 50
    other_watermarks: []
  audit:
    rows: 128
    vae_passes: [1, 2, 4]
    diffusion_timesteps: [40, 100, 200]
    denoising_weights: [0.05, 0.15, 0.5]
    known_images: [1, 10, 100]
    retraining:
      pairs: 2400
      steps: [10, 30, 100, 300, 1000]
      batch_size: 24
      learning_rate: 0.0001
    scan_starts: 4
