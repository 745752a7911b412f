# `tripmark audit` copies stages/audit/pipeline.yaml to audit/dvc.yaml. Edit the original.
vars:
- ../params.yaml

stages:
  plan:
    cmd: python -m stages.plan audit/dvc.yaml
    wdir: ..
    always_changed: true
    outs:
    - data/plan/inputs.json
    - data/plan/model.json
    - data/plan/scan.json
    - data/plan/page.json

  inputs:
    cmd: python -m stages.audit.inputs
    wdir: ..
    params:
    - custom.defences
    - seed
    - ${profile}.audit.denoising_weights
    - ${profile}.audit.diffusion_timesteps
    - ${profile}.audit.known_images
    - ${profile}.audit.rows
    - ${profile}.audit.vae_passes
    - ${profile}.editor
    - ${profile}.precision
    - ${profile}.sampler
    deps:
    - data/plan/inputs.json
    - data/pairs/train.parquet
    - data/pairs/validation.parquet
    - data/marked/validation.parquet
    - data/pairs/test.parquet
    - data/marked/test.parquet
    - models/finetuned
    - models/targets
    outs:
    - reports/audit/inputs.parquet: &marked_images {push: true}

  model:
    cmd: python -m stages.audit.model
    wdir: ..
    params:
    - seed
    - ${profile}.audit.retraining
    - ${profile}.audit.rows
    - ${profile}.clip
    - ${profile}.precision
    - ${profile}.sampler
    deps:
    - data/plan/model.json
    - data/pairs/train.parquet
    - data/pairs/test.parquet
    - data/marked/test.parquet
    - models/finetuned
    - models/targets
    outs:
    - reports/audit/model.parquet

  scan:
    cmd: python -m stages.audit.scan
    wdir: ..
    params:
    - seed
    - ${profile}.audit.scan_starts
    deps:
    - data/plan/scan.json
    - data/pairs/train.parquet
    - models/finetuned
    outs:
    - reports/audit/scan: *marked_images

  page:
    cmd: python -m stages.audit.page
    wdir: ..
    params:
    - custom.defences
    - watermark
    - ${profile}.audit.retraining
    - ${profile}.editor
    deps:
    - data/plan/page.json
    - reports/audit/inputs.parquet
    - reports/audit/model.parquet
    - reports/audit/scan
    - models/targets
    - models/threshold.json
    outs:
    - reports/audit/index.html: *marked_images
    - reports/audit/charts
    metrics:
    - reports/metrics/audit.json: {cache: false}
