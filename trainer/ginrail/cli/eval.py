"""`ginrail eval`."""

from ginrail import hub
from ginrail.cli.arguments import Arguments, new_flags
from ginrail.errors import UsageError

USAGE = "ginrail eval RUN [--checkpoint=best] [--data=PATH] [--json]"
FLAGS = new_flags(data=True, hosts=True, checkpoint=True)


def run(arguments: Arguments) -> None:
    from ginrail.cli.runs import join_hosts, print_metrics
    from ginrail.config.runs import trainer_in

    options = arguments.flags
    (name,) = arguments.runs
    if name.startswith(hub.PREFIX) and not options.data:
        raise UsageError(f"{name} has no data of its own. Give --data.")
    join_hosts(options)
    trainer = trainer_in(name, options.gin_param, options.data)
    trainer.restore(options.checkpoint)
    print_metrics(trainer.evaluate(), options.json)
