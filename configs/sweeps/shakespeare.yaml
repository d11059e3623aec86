# 16 settings of gru_lm.gin, each to its end.
MultifactorSchedule.constant: [1e-2, 3e-3, 1e-3, 3e-4]
AdamW.weight_decay: [0.1, 1.0]
RecurrentLM.dropout: [0.0, 0.2]
