MultifactorSchedule.constant: [0.05, 0.01]

derived:
  AdamW.weight_decay: 2 * constant
