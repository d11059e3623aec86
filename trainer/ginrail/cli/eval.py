"""`ginrail eval`."""

from ginrail.cli.arguments import Arguments, new_flags

USAGE = "ginrail eval RUN [--checkpoint=best] [--data=PATH] [--json]"
FLAGS = new_flags(data=True, hosts=True, checkpoint=True)


def run(arguments: Arguments) -> None:
    from ginrail.cli.runs import join_hosts, print_metrics
    from ginrail.config.loading import trainer_in

    options = arguments.flags
    join_hosts(options)
    trainer = trainer_in(arguments.runs[0], options.gin_param, options.data)
    trainer.restore(options.checkpoint)
    print_metrics(trainer.evaluate(), options.json)
