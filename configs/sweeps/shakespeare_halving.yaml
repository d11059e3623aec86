# The settings of shakespeare.yaml, of which only the best third go on from each rung.
MultifactorSchedule.constant: [1e-2, 3e-3, 1e-3, 3e-4]
AdamW.weight_decay: [0.1, 1.0]
RecurrentLM.dropout: [0.0, 0.2]

early_stopping: {rule: successive_halving, after_steps: 100, reduction_factor: 3}
