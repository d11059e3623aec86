# IsoFLOP curves for decoder_tiny.gin: five widths at three budgets, for `report --scaling`.
Trainer.flops: [3e10, 1e11, 3e11]
DecoderLM.d_model: [12, 16, 24, 32, 48]

derived:
  DecoderLM.d_ff: 2 * d_model
  MultifactorSchedule.constant: 0.01 * sqrt(32 / d_model)
  # A twentieth of the run. The weights, the head and attention cost a token about this:
  TOKEN_FLOPS: 6 * d_model * (10 * n_layers * d_model + 256 + 2 * n_layers * SEQ_LEN)
  MultifactorSchedule.warmup_steps: round(flops / (TOKEN_FLOPS * batch_size * SEQ_LEN) / 20)

# The same in all trials. No text is read twice, so there is no need for dropout.
DecoderLM.n_heads: 2
DecoderLM.dropout: null
DotProductAttention.dropout: null
Trainer.batch_size: 8
Trainer.eval_every: 100000
Trainer.eval_examples: 2048
Trainer.checkpoint_every: 100000
Trainer.log_every: 50
