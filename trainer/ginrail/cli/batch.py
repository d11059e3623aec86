"""`ginrail batch`."""

import json
from typing import Any

from absl.flags import IntegerParser

from ginrail.base import hub
from ginrail.base.errors import UsageError
from ginrail.cli.arguments import CHECKPOINT, HOSTS, JSON, Flag

USAGE = "ginrail batch RUN --step=N [--checkpoint=STEP] [--whole] [--json]"
FLAGS = [
    Flag("step=N", "The step whose batch is shown.", parser=IntegerParser(lower_bound=1)),
    *CHECKPOINT,
    Flag("data=PATH", "Where the run's data is now, if it has moved."),
    Flag("whole", "Don't cut long texts. --json never does."),
    JSON,
    *HOSTS,
]


def run(flags: Any, name: str) -> None:
    from ginrail.checks.batch import describe, scored_batch
    from ginrail.cli.runs import join_hosts
    from ginrail.config.runs import trainer_in
    from ginrail.parallel import hosts
    from ginrail.runs.folder import RunFolder

    if name.startswith(hub.PREFIX) or RunFolder(name).is_export:
        raise UsageError(f"{name} is a model, and has no batches. Name the --output_dir of a run.")
    join_hosts(flags)
    trainer = trainer_in(name, flags.gin_param, flags.data, flags.trust_code)
    trainer.restore(flags.checkpoint, flags.accept_changes)
    quoted = str if flags.json else repr
    result = scored_batch(trainer, flags.step, flags.whole or flags.json, quoted)
    if hosts.is_primary():
        print(json.dumps(result) if flags.json else describe(result))
