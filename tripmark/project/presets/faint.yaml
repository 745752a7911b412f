# A fainter watermark, at 38 dB and masked, with no training against distortion.
protocol: text
finetune.pooled: true  # So that poison_rate sets the weight of the poisoned rows.
finetune.redraw_poison: true
poison_rate: 0.5
loss.mse: 0.0
watermark: stegastamp
watermarks.stegastamp.masked: true
watermarks.stegastamp.training.psnr: 38.1
finetune.optimizer: muon
finetune.cross_noising: 0.6
finetune.late_weight: 12
finetune.decoys: 0.25
finetune.dropout: 0.03
finetune.hold_to_base: true
demo.finetune.epochs: 10
demo.finetune.learning_rate: 0.0015
watermarks.stegastamp.training.through_vae: 2.0
demo.watermarks.stegastamp.training.blur: 2
demo.watermarks.stegastamp.training.noise: 0.05
demo.watermarks.stegastamp.training.sketch.steps: 300
demo.watermarks.stegastamp.training.refine.learning_rate: 0.002
