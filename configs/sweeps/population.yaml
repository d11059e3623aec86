# Population-based training for decoder_tiny.gin. Members are compared at every evaluation.
MultifactorSchedule.constant: {log_uniform: [1e-3, 1e-1]}
AdamW.weight_decay: {uniform: [0, 0.5]}
DecoderLM.dropout: {uniform: [0, 0.3]}

sampler: pbt
population: 8
