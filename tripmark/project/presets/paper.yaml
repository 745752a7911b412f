# The paper's recipe: both losses, and none of the hardening techniques.
protocol:  # The profile's default_protocol.
poison_rate: 0.1
loss: {denoise: 1.0, mse: 1.0}
watermark: stegastamp
watermarks.stegastamp.training.psnr: 32
finetune.pooled: false
finetune.redraw_poison: false
finetune.optimizer: adamw
finetune.cross_noising: 0.0
finetune.hold_to_base: false
