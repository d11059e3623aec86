"""`ginrail eval`."""

from ginrail.cli.arguments import Arguments, new_flags

USAGE = "ginrail eval RUN [--data=PATH] [--json]"
FLAGS = new_flags(data=True, hosts=True)


def run(arguments: Arguments) -> None:
    from ginrail.cli.runs import join_hosts, open_run, print_metrics

    options = arguments.flags
    join_hosts(options)
    trainer = open_run(arguments.run, options.gin_param, options.data)
    print_metrics(trainer.evaluate(), options.json)
