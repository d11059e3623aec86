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
  - Training: [configs.md, models.md, attention.md, experts.md, objectives.md, schedules.md, stages.md, callbacks.md, checkpoints.md, watching.md, sweeps.md, population.md, mup.md, scaling-laws.md]
  - Data: [data.md, held-out.md, data-formats.md, chat-data.md, large-data.md]
  - Trained models: [after-training.md, pretrained.md, preferences.md, classifiers.md, rewards.md, distillation.md, exports.md, benchmarks.md, reports.md]
  - Clusters: [pods.md, gpus.md]
  - Extending: [extending.md, other-libraries.md, architecture.md]
  - Figures: [results.md, performance.md]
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
