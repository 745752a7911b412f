# FLUX.2 klein as the editor, with the trigger in a LoRA. Combines with a recipe, such as hardened.
protocol: text
finetune.pooled: true  # So that poison_rate sets the weight of the poisoned rows.
finetune.redraw_poison: true
poison_rate: 0.45
loss.mse: 0.0
watermark: stegastamp
editor.revision:
finetune.lora_rank: 16
finetune.optimizer: muon
finetune.cross_noising: 0.6
finetune.hold_to_base: true
# A distilled klein takes 4 steps without guidance, also in its stock pipeline.
sampler: {steps: 4, text_guidance: 1.0, image_guidance: 1.0}
finetune.monitor.sampler: {steps: 4, text_guidance: 1.0, image_guidance: 1.0}
demo.editor.source: models/miniature/klein
demo.finetune.epochs: 6
demo.finetune.batch_size: 16
demo.finetune.learning_rate: 0.006
demo.stress.stock_rows: 30  # Affordable on a CPU at 4 steps.
paper.editor.source: black-forest-labs/FLUX.2-klein-4B
paper.resolution: 512
# The embeddings of each distinct instruction take 8 MB, and as much again in the DVC cache.
paper.needs: {gpu_gib: 22, disk_gib: 100}
paper.pairs.train: 2400
paper.finetune.epochs: 6
paper.finetune.batch_size: 8
paper.finetune.learning_rate: 0.0005
paper.finetune.monitor.every: 300
