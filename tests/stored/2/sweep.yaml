MultifactorSchedule.constant: [0.05, 0.01]
