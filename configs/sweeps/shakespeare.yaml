# 16 schedules for gru_lm.gin, each to its end.
MultifactorSchedule.constant: [3e-2, 1e-2, 3e-3, 1e-3]
MultifactorSchedule.warmup_steps: [10, 50]
MultifactorSchedule.cosine_floor: [0.05, 0.5]
