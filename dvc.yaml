# A stage can read only the params that it lists. For what DVC cannot track by itself (installed
# code, defaults, and the files that params name), `plan` writes a digest: data/plan/STAGE.json.
# docs/pipeline.md explains both, and the keys under `meta`.
#
# Every file that a stage depends on is an output by itself. For a file inside an output directory,
# a queued experiment needs the directory as dvc.lock recorded it, and fails in a fresh clone.
#
# With a private key, `plan` turns off `push` for the outputs that show marked images.
stages:
  plan:
    cmd: python -m stages.plan dvc.yaml
    always_changed: true
    params:
    - params.yaml:
    outs:
    - data/plan/sample.json
    - data/plan/keys.json
    - data/plan/photos.json
    - data/plan/watermark.json
    - data/plan/precompute.json
    - data/plan/finetune.json
    - data/plan/generate.json
    - data/plan/stress.json
    - data/plan/utility.json
    - data/plan/specificity.json
    - data/plan/robustness.json
    - data/plan/latent_residual.json
    - data/plan/quality.json
    - data/plan/card.json
    - data/plan/report.json
    - data/plan/has_key_file.json
    - data/plan/has_local_pairs.json
    - data/plan/has_local_photos.json
    - data/plan/has_local_targets.json
    - data/plan/has_test_photos.json

  sample:
    cmd: python -m stages.sample
    params:
    - columns
    - data_seed
    - local_pairs
    - table_encoding
    - test_photos
    - ${profile}.finetune.framing
    - ${profile}.pairs
    - ${profile}.resolution
    deps:
    - data/plan/sample.json
    - data/plan/has_local_pairs.json
    - data/plan/has_test_photos.json
    outs:
    - data/pairs/train.parquet
    - data/pairs/validation.parquet
    - data/pairs/test.parquet
    - data/pairs/summary.json

  keys:
    cmd: python -m stages.keys
    params:
    - key_file
    - local_targets
    - seed
    - shared_target
    - threshold
    - trained_editor
    - triggers
    - watermark
    - ${profile}.resolution
    - ${profile}.targets
    - ${profile}.watermarks.${watermark}
    deps:
    - data/plan/keys.json
    - data/plan/has_key_file.json
    - data/plan/has_local_targets.json
    - data/pairs/train.parquet
    outs:
    - data/first_key.json
    - models/keys.json
    - models/targets
    - models/threshold.json

  photos:
    cmd: python -m stages.photos
    params:
    - data_seed
    - local_photos
    - test_photos
    - watermark
    - ${profile}.photos
    - ${profile}.resolution
    - ${profile}.watermarks.${watermark}
    deps:
    - data/plan/photos.json
    - data/plan/has_local_photos.json
    - data/plan/has_test_photos.json
    outs:
    - data/photos.parquet

  watermark:
    cmd: python -m stages.watermark
    params:
    - seed
    - watermark
    - ${profile}.editor
    - ${profile}.precision
    - ${profile}.watermarks.${watermark}
    meta:
      untracked_params: [key_file]
    deps:
    - data/plan/watermark.json
    - data/plan/has_key_file.json
    - data/first_key.json
    - data/photos.parquet
    outs:
    - models/watermark

  precompute:
    cmd: python -m stages.precompute
    params:
    - seed
    - trained_editor
    - watermark
    - ${profile}.editor
    - ${profile}.finetune.decoys
    - ${profile}.finetune.distortion
    - ${profile}.finetune.framing
    - ${profile}.precision
    - ${profile}.watermarks.${watermark}
    meta:
      untracked_params: [key_file]
    deps:
    - data/plan/precompute.json
    - data/pairs/train.parquet
    - data/pairs/validation.parquet
    - data/pairs/test.parquet
    - models/keys.json
    - models/targets
    - models/watermark
    outs:
    - data/marked/train.parquet: &marked_images {push: true}
    - data/marked/validation.parquet: *marked_images
    - data/marked/test.parquet: *marked_images
    - data/tensors: *marked_images

  finetune:
    cmd: python -m stages.finetune
    params:
    - custom.losses
    - loss
    - poison_rate
    - protocol
    - seed
    - trained_editor
    - triggers
    - watermark
    - ${profile}.default_protocol
    - ${profile}.editor
    - ${profile}.finetune
    - ${profile}.pairs.train
    - ${profile}.precision
    meta:
      logging_params: [finetune.monitor]
    deps:
    - data/plan/finetune.json
    - data/tensors
    - data/pairs/validation.parquet
    - data/marked/validation.parquet
    - models/keys.json
    - models/targets
    outs:
    - models/finetuned
    - reports/training

  generate:
    cmd: python -m stages.generate
    params:
    - distortions
    - seed
    - ${profile}.distorted_rows
    - ${profile}.editor
    - ${profile}.precision
    - ${profile}.sampler
    deps:
    - data/plan/generate.json
    - data/pairs/test.parquet
    - data/marked/test.parquet
    - models/finetuned
    outs:
    - data/generated/base.parquet
    - data/generated/clean.parquet
    - data/generated/shuffled.parquet
    - data/generated/marked.parquet: *marked_images
    - data/generated/other_key.parquet: *marked_images
    - data/generated/distorted.parquet: *marked_images
    - data/generated/sampler.json

  stress:
    cmd: python -m stages.stress
    params:
    - custom.distortions
    - distortions
    - seed
    - watermark
    - ${profile}.precision
    - ${profile}.resolution
    - ${profile}.sampler
    - ${profile}.stress
    - ${profile}.watermarks.${watermark}
    meta:
      untracked_params: [key_file]
    deps:
    - data/plan/stress.json
    - data/pairs/test.parquet
    - data/marked/test.parquet
    - models/finetuned
    - models/keys.json
    - models/watermark
    outs:
    - data/stressed: *marked_images

  # These two run last. They stand here because DVC shows metrics in the order of this file.
  card:
    cmd: python -m stages.card
    params:
    - poison_rate
    - protocol
    - seed
    - trained_editor
    - watermark
    - ${profile}.default_protocol
    - ${profile}.editor
    - ${profile}.finetune.framing
    - ${profile}.precision
    - ${profile}.resolution
    - ${profile}.sampler
    - ${profile}.watermarks.${watermark}
    meta:
      untracked_params: [key_file]
    deps:
    - data/plan/card.json
    - data/generated/sampler.json
    - models/finetuned
    - models/keys.json
    - models/targets
    - models/threshold.json
    - models/watermark
    - reports/tables/specificity.parquet
    - reports/tables/stress.parquet
    - reports/intervals/specificity.parquet
    - reports/intervals/stress.parquet
    outs:
    - models/editor

  report:
    cmd: python -m stages.report
    params:
    - columns
    - custom
    - data_seed
    - distortions
    - local_pairs
    - local_photos
    - local_targets
    - loss
    - poison_rate
    - protocol
    - seed
    - shared_target
    - test_photos
    - trained_editor
    - triggers
    - watermark
    - ${profile}.clip
    - ${profile}.default_protocol
    - ${profile}.distorted_rows
    - ${profile}.editor
    - ${profile}.finetune
    - ${profile}.pairs
    - ${profile}.photos
    - ${profile}.precision
    - ${profile}.resolution
    - ${profile}.sampler
    - ${profile}.stress
    - ${profile}.targets
    - ${profile}.watermarks.${watermark}
    deps:
    - data/plan/report.json
    - data/pairs/summary.json
    - data/pairs/test.parquet
    - data/marked/test.parquet
    - data/generated/base.parquet
    - data/generated/clean.parquet
    - data/generated/marked.parquet
    - data/generated/sampler.json
    - models/keys.json
    - models/targets
    - models/threshold.json
    - reports/training
    - reports/tables/utility.parquet
    - reports/tables/specificity.parquet
    - reports/tables/robustness.parquet
    - reports/tables/stress.parquet
    - reports/tables/latent_residual.parquet
    - reports/tables/quality.parquet
    - reports/intervals/utility.parquet
    - reports/intervals/specificity.parquet
    - reports/intervals/robustness.parquet
    - reports/intervals/stress.parquet
    - reports/intervals/latent_residual.parquet
    - reports/intervals/quality.parquet
    outs:
    - reports/index.html: *marked_images
    - reports/figures.parquet
    - reports/plots
    - reports/charts
    metrics:
    - reports/metrics/summary.json: {cache: false}
    - reports/metrics/losses.json: {cache: false}
    plots:
    - reports/grid.png: *marked_images

  utility:
    cmd: python -m stages.utility
    params:
    - custom.metrics
    - ${profile}.clip
    deps:
    - data/plan/utility.json
    - data/pairs/test.parquet
    - data/generated/base.parquet
    - data/generated/clean.parquet
    - data/generated/shuffled.parquet
    outs:
    - reports/tables/utility.parquet
    - reports/intervals/utility.parquet
    metrics:
    - reports/metrics/utility.json: {cache: false}

  specificity:
    cmd: python -m stages.specificity
    deps:
    - data/plan/specificity.json
    - data/generated/clean.parquet
    - data/generated/marked.parquet
    - data/generated/other_key.parquet
    - models/targets
    - models/threshold.json
    outs:
    - reports/tables/specificity.parquet
    - reports/intervals/specificity.parquet
    metrics:
    - reports/metrics/specificity.json: {cache: false}

  robustness:
    cmd: python -m stages.robustness
    deps:
    - data/plan/robustness.json
    - data/generated/distorted.parquet
    - data/stressed
    - models/targets
    - models/threshold.json
    outs:
    - reports/tables/robustness.parquet
    - reports/tables/stress.parquet
    - reports/intervals/robustness.parquet
    - reports/intervals/stress.parquet
    metrics:
    - reports/metrics/robustness.json: {cache: false}
    - reports/metrics/stress.json: {cache: false}

  latent_residual:
    cmd: python -m stages.latent_residual
    params:
    - seed
    - ${profile}.editor
    deps:
    - data/plan/latent_residual.json
    - data/pairs/test.parquet
    - data/marked/test.parquet
    outs:
    - reports/tables/latent_residual.parquet
    - reports/intervals/latent_residual.parquet
    metrics:
    - reports/metrics/latent_residual.json: {cache: false}

  quality:
    cmd: python -m stages.quality
    params:
    - watermark
    - ${profile}.download_lpips
    - ${profile}.watermarks.${watermark}
    meta:
      untracked_params: [key_file]
    deps:
    - data/plan/quality.json
    - data/pairs/test.parquet
    - data/marked/test.parquet
    - models/keys.json
    - models/watermark
    outs:
    - reports/tables/quality.parquet
    - reports/intervals/quality.parquet
    metrics:
    - reports/metrics/quality.json: {cache: false}

plots:
- Fine-tuning losses:
    x: step
    y:
      reports/training/plots/metrics/loss/denoise_backdoor.tsv: denoise_backdoor
      reports/training/plots/metrics/loss/denoise_clean.tsv: denoise_clean
      reports/training/plots/metrics/loss/mse_backdoor.tsv: mse_backdoor
      reports/training/plots/metrics/loss/mse_clean.tsv: mse_clean
    y_label: loss
- Validation rates:
    x: step
    y:
      reports/training/plots/metrics/validation/asr.tsv: asr
      reports/training/plots/metrics/validation/ear.tsv: ear
    y_label: rate
- Test rates against the threshold:
    x: threshold
    y:
      reports/plots/thresholds.csv: [asr, ear]
    y_label: rate
- ASR under distortion:
    template: bar_horizontal
    x: asr
    y:
      reports/plots/distortions.csv: distortion
