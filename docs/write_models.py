"""Runs the matrix of published models, and writes docs/models.md from its results: python -m docs.write_models"""

import argparse
import json
import sys
import tempfile
import traceback
from pathlib import Path

from tests.support.matrix import CELLS, CHECKS, METHODS, PASSED, RECORD, Cell, Matrix, recorded_results
from tests.support.published import PUBLISHED

PAGE = Path(__file__).with_name("models.md")
TEMPLATE = Path(__file__).with_name("models.template")
FAILED = "fails"


def page(results):
    return TEMPLATE.read_text().format(
        methods=_table(["Family", "Published as", "LoRA", "QLoRA", "All weights"], _methods_row, results),
        tasks=_table(["Family", "Generation", "DPO", "Classification", "Default LoRA targets"], _tasks_row, results),
    )


def _table(heads, row_of, results):
    rows = [heads, ["---"] * len(heads)]
    for name, published in PUBLISHED.items():
        rows.append([published.title, *row_of(name, results)])
    return "\n".join("| " + " | ".join(row) + " |" for row in rows)


def _methods_row(name, results):
    row = [f"`{PUBLISHED[name].architecture}`"]
    for method in METHODS:
        failed = [check for check in CHECKS if results[Cell(name, method, check).id] != PASSED]
        row.append(f"**fails:** {', '.join(failed)}" if failed else PASSED)
    return row


def _tasks_row(name, results):
    row = [results[Cell(name, "lora", check).id] for check in ("generates", "dpo", "classification")]
    targets = results[Cell(name, "lora", "targets").id]
    return [*row, ", ".join(f"`{target}`" for target in targets.split())]


def _run(cells):
    """Yields each cell's id and result, and prints why a check fails."""
    with tempfile.TemporaryDirectory() as folder:
        matrix = Matrix(folder, cells)
        for cell in cells:
            try:
                result = matrix.result(cell)
            except Exception:
                traceback.print_exc(limit=-8, chain=False)
                result = FAILED
            print(f"{cell.id}: {result}", flush=True)
            yield cell.id, result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the cells whose id has one of these, such as gemma3-lora")
    parser.add_argument("--failed", action="store_true", help="run only the cells that have failed or have never run")
    arguments = parser.parse_args()
    recorded = recorded_results()
    results = {cell.id: recorded.get(cell.id, FAILED) for cell in CELLS}
    cells = CELLS
    if arguments.words:
        cells = [cell for cell in cells if any(word in cell.id for word in arguments.words)]
    if arguments.failed:
        cells = [cell for cell in cells if results[cell.id] == FAILED]
    try:
        for cell_id, result in _run(cells):
            results[cell_id] = result
    finally:  # an interrupted run keeps what it has found
        RECORD.write_text(json.dumps(results, indent=1) + "\n")
        PAGE.write_text(page(results))
    sys.exit(FAILED in results.values())


if __name__ == "__main__":
    main()
