"""Have a run's model answer or label prompts, or the rows of a file."""

import argparse

from orchestrator import api
from orchestrator.cli.shared import Outcome, add_data_arguments, add_run_arguments, data_overrides
from orchestrator.storage.tables import rows_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    add_data_arguments(parser)
    parser.add_argument("--prompt", action="append", metavar="TEXT", help="a text or a JSON chat; may be repeated")
    parser.add_argument("--to", metavar="FILE", help="write the rows and their predictions as .csv, .tsv or .jsonl")
    parser.add_argument("--max-new-tokens", type=int, metavar="N", help="default: the longest example, or 256")


def execute(arguments: argparse.Namespace) -> Outcome:
    from orchestrator.report.scores import describe_predictions

    table = api.predict(
        arguments.run,
        arguments.data,
        prompt=arguments.prompt,
        to=arguments.to,
        overrides=data_overrides(arguments),
        checkpoint=arguments.checkpoint,
        max_new_tokens=arguments.max_new_tokens,
        trust_code=arguments.trust_code,
    )
    if arguments.to:
        print(f"Wrote {len(table):,} rows to {arguments.to}")
        return Outcome({"rows": len(table), "path": arguments.to})
    print(describe_predictions(rows := rows_of(table)))
    return Outcome({"rows": len(table), "predictions": rows})
