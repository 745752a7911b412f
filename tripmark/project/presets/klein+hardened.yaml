# Values for `tripmark preset klein hardened` alone. They override those of both presets.
finetune.lora_rank: 32
# The miniature gets a short run on large images, so its task is easier than in hardened.yaml.
demo.watermarks.spread.training.psnr: 31
demo.finetune.distortion: 0.25
demo.finetune.decoys: 0.35
demo.pairs.train: 4800
demo.finetune.epochs: 8
demo.finetune.learning_rate: 0.005
# Estimates: klein's budgets, plus images of one megapixel and the hard negatives.
paper.needs: {gpu_gib: 30, disk_gib: 180}
