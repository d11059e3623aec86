# For decoder_scaling.gin and `report --scaling`: five widths at each of three budgets.
Trainer.flops: [8e9, 2.4e10, 7.2e10]
DecoderLM.d_model: [12, 16, 24, 36, 56]

derived:
  DecoderLM.d_ff: 2 * d_model
  # What a token costs in the one layer's weights, the head and attention.
  TOKEN_FLOPS: 6 * d_model * (10 * d_model + 256 + 2 * SEQ_LEN)
  # A twentieth of the run.
  WarmupStableDecay.warmup_steps: ceil(flops / (TOKEN_FLOPS * batch_size * SEQ_LEN) / 20)
