# The settings of shakespeare.yaml, of which only the best third go on from each rung.
MultifactorSchedule.constant: [3e-2, 1e-2, 3e-3, 1e-3]
MultifactorSchedule.warmup_steps: [10, 50]
MultifactorSchedule.cosine_floor: [0.05, 0.5]

early_stopping: {rule: successive_halving, after_steps: 100, reduction_factor: 3}
