"""The commands that use a trained run: eval, predict, export and report."""

from argparse import ArgumentParser, Namespace
from typing import Any

from orchestrator import api
from orchestrator.cli.command import Command, Outcome
from orchestrator.report.scores import describe_evaluation, describe_predictions
from orchestrator.spec.errors import JobError
from orchestrator.spec.job import Job
from orchestrator.spec.overrides import from_arguments
from orchestrator.storage.tables import rows_of


class EvalCommand(Command):
    """Evaluate a run's model, on its own evaluation data or on any other."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        _add_run_arguments(parser)
        _add_data_arguments(parser)

    def execute(self, arguments: Namespace) -> Outcome:
        evaluation = api.evaluate(
            arguments.run,
            arguments.data,
            overrides=_data_overrides(arguments),
            checkpoint=arguments.checkpoint,
            trust_code=arguments.trust_code,
        )
        print(describe_evaluation(evaluation))
        return Outcome(evaluation)


class PredictCommand(Command):
    """Have a run's model answer or label prompts, or the rows of a file."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        _add_run_arguments(parser)
        _add_data_arguments(parser)
        parser.add_argument("--prompt", action="append", metavar="TEXT", help="a text or a JSON chat; may be repeated")
        parser.add_argument("--to", metavar="FILE", help="write the rows and their predictions as .csv, .tsv or .jsonl")
        parser.add_argument("--max-new-tokens", type=int, metavar="N", help="default: the longest example, or 256")

    def execute(self, arguments: Namespace) -> Outcome:
        table = api.predict(
            arguments.run,
            arguments.data,
            prompt=arguments.prompt,
            to=arguments.to,
            overrides=_data_overrides(arguments),
            checkpoint=arguments.checkpoint,
            max_new_tokens=arguments.max_new_tokens,
            trust_code=arguments.trust_code,
        )
        if arguments.to:
            print(f"Wrote {len(table):,} rows to {arguments.to}")
            return Outcome({"rows": len(table), "path": arguments.to})
        rows = rows_of(table)
        print(describe_predictions(rows))
        return Outcome({"rows": len(table), "predictions": rows})


class ExportCommand(Command):
    """Write a run's model to a folder that plain transformers or PEFT loads."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        _add_run_arguments(parser)
        parser.add_argument("--to", required=True, metavar="DIR", help="a new or empty folder, or a URI")
        parser.add_argument("--merge", action="store_true", help="merge the adapter into its base model")

    def execute(self, arguments: Namespace) -> Outcome:
        path = api.export(
            arguments.run,
            arguments.to,
            merge=arguments.merge,
            checkpoint=arguments.checkpoint,
            trust_code=arguments.trust_code,
        )
        print(f"Exported to {path}")
        return Outcome({"path": path})


class ReportCommand(Command):
    """Draw runs, or a sweep, on one page that works offline."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("runs", metavar="RUN", nargs="+", help="the folder of a run or of a sweep")
        parser.add_argument(
            "--to", metavar="FILE", help="default: report.html, in the folder of a single run or else here"
        )

    def execute(self, arguments: Namespace) -> Outcome:
        path = api.write_report(*arguments.runs, to=arguments.to)
        print(f"Report: {path}")
        return Outcome({"path": path})


def _add_run_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the run folder")
    parser.add_argument("--checkpoint", metavar="best|last|STEP", help="use these weights, not those of model/")
    parser.add_argument("--trust-code", action="store_true", help="let the run's imports, or its model's code, run")


def _add_data_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="such as data.eval.limit=100")
    parser.add_argument("--data", metavar="SOURCE", help="a file, glob, folder, URI or hub data set")


def _data_overrides(arguments: Namespace) -> dict[str, Any]:
    for word in arguments.overrides:
        if "=" not in word:
            raise JobError(f"'{word}' is not key=value. Name a file with --data, or give a text with --prompt.")
    return from_arguments(arguments.overrides, Job)
