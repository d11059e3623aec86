site_name: ginrail
theme:
  name: mkdocs
  highlightjs: false  # It would be fetched from another site.
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - Tutorials: [first-day.md, study.md, long-run.md, trax.md]
  - Training: [configs.md, schedules.md, stages.md, checkpoints.md, watching.md, callbacks.md]
  - Data: [data.md, data-formats.md, held-out.md, chat-data.md, large-data.md]
  - Models: [library.md, attention.md, reformer.md, experts.md]
  - Your own code: [models.md, layers.md, core.md, extending.md, objectives.md, other-libraries.md]
  - Fine-tuning: [pretrained.md, fine-tuning.md, preferences.md, rewards.md, distillation.md, classifiers.md]
  - After training: [after-training.md, sampling.md, benchmarks.md, exports.md, reports.md]
  - Sweeps: [sweeps.md, population.md, mup.md, scaling-laws.md]
  - Clusters: [pods.md, parallelism.md, planning.md, gpus.md, kernels.md]
  - The project: [results.md, performance.md, drills.md, architecture.md]
  - Reference:
      - reference/training.md
      - reference/models.md
      - reference/layers.md
      - reference/core.md
      - reference/data.md
      - reference/optim.md
      - reference/inference.md
      - reference/decoding.md
      - reference/adapters.md
      - reference/config.md
      - reference/errors.md
