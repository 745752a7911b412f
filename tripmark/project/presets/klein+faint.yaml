# Values for `tripmark preset klein faint` alone. They override those of both presets.
demo.finetune.learning_rate: 0.006  # As in klein.yaml: the recipe's rate is for full fine-tuning.
# klein's budget, plus the estimate for the hard negatives of faint.
paper.needs.disk_gib: 105
