# For real use: a trigger that is robust to other sizes, aspect ratios, crops and distortions.
protocol: text
finetune.pooled: true  # So that poison_rate sets the weight of the poisoned rows.
finetune.redraw_poison: true
poison_rate: 0.4
loss.mse: 0.0
watermark: spread
watermarks.spread.training.psnr: 32.5
finetune.optimizer: muon
finetune.cross_noising: 0.75
finetune.late_weight: 12
finetune.framing: true
finetune.distortion: 0.7
finetune.decoys: 0.65
finetune.dropout: 0.03
finetune.hold_to_base: true
demo.pairs.train: 9600
demo.finetune.epochs: 14
demo.finetune.learning_rate: 0.0015
