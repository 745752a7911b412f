schema: '2.0'
stages:
  keys:
    cmd: python -m stages.keys
    deps:
    - path: data/pairs/train.parquet
      hash: md5
      md5: 020171c8eb5f0894a8afe9131cbd53b4
      size: 71345677
    - path: data/plan/keys.json
      hash: md5
      md5: 1cc1b8080eb07a0ed118f181d3c529b9
      size: 242
    outs:
    - path: data/first_key.json
      hash: md5
      md5: 000cb45fbb9ae51ad2438e8827a94ab2
      size: 40
    - path: models/keys.json
      hash: md5
      md5: 74adce84398e3ea8fd9a1dcde9f87e5e
      size: 67
    - path: models/targets
      hash: md5
      md5: a02d6b66d76f3e70a2b912c5ac967c7d.dir
      size: 1698
      nfiles: 1
    - path: models/threshold.json
      hash: md5
      md5: fa8929f7b3a4b6d38d10c1fc69ab7e9b
      size: 38
  sample:
    cmd: python -m stages.sample
    deps:
    - path: data/plan/sample.json
      hash: md5
      md5: 7cc8f1754c7c213011cde746a246e855
      size: 242
    outs:
    - path: data/pairs/summary.json
      hash: md5
      md5: fda39ae5048c74cda040ff829ac00f73
      size: 73
    - path: data/pairs/test.parquet
      hash: md5
      md5: 29b22754dd1ae1cf681dbbf28e82b9a3
      size: 7485478
    - path: data/pairs/train.parquet
      hash: md5
      md5: 020171c8eb5f0894a8afe9131cbd53b4
      size: 71345677
    - path: data/pairs/validation.parquet
      hash: md5
      md5: 2506fa243a3b94adf4a4a02c72092e2d
      size: 3011418
  photos:
    cmd: python -m stages.photos
    deps:
    - path: data/plan/photos.json
      hash: md5
      md5: 47eade4d15f98885d3b2d677952fb7d3
      size: 242
    outs:
    - path: data/photos.parquet
      hash: md5
      md5: be387af7577f12f9b93cc6121f7b4e05
      size: 10224052
