WarmupStableDecay.peak: {log_uniform: [1e-3, 1e-1]}
Muon.momentum: {uniform: [0.5, 0.9]}

sampler: pbt
population: 2
