# Every combination, for reformer.gin or reformer_tiny.gin.
MultifactorSchedule.constant: [1e-3, 3e-3]
ReformerLM.n_layers: [1, 2]
