"""Encodes sample chats with every chat template in TRL's wheel, and prints what each can train.

python -m benchmarks.templates [--show NAME]
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

from orchestrator.data.rows import RowError
from tests.support.vendor_templates import NO_PLACE, SAMPLES, TRAINS, WITH_SWITCH, Trial, template_files


def show(file: Path) -> None:
    trial = Trial(file)
    for name, sample in SAMPLES.items():
        try:
            for prompt, answer in trial.turns(sample, {}):
                print(f"{name}: {trial.tokenizer.decode(prompt)[-60:]!r} -> {trial.tokenizer.decode(answer)!r}")
        except RowError as error:
            print(f"{name}: {error.reason}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--show", nargs="+", metavar="NAME", help="print the trained text of these templates")
    names, files = parser.parse_args().show, template_files()
    if not files:
        sys.exit("This needs TRL: pip install trl")
    if names:
        for file in (file for file in files if file.stem in names):
            print(f"# {file.stem}")
            show(file)
        return 0
    print(f"| Template | {' | '.join(SAMPLES)} | Stops |\n|{'---|' * (len(SAMPLES) + 2)}")
    totals: dict[str, Counter[str]] = {name: Counter() for name in SAMPLES}
    for file in files:
        trial = Trial(file)
        verdicts = {name: trial.verdict(sample) for name, sample in SAMPLES.items()}
        stops = " ".join(f"`{stop}`".replace("|", "\\|") for stop in trial.format.frame.stops)
        print(f"| {file.stem} | {' | '.join(verdicts.values())} | {stops} |")
        for name, verdict in verdicts.items():
            totals[name][verdict if verdict in (TRAINS, WITH_SWITCH, NO_PLACE) else "fault"] += 1
    print(
        f"\n{len(files)} templates. {WITH_SWITCH}: with the option that the error names. {NO_PLACE}: it has no place."
    )
    for name, counts in totals.items():
        print(f"{name}: {', '.join(f'{counts[it]} {it}' for it in (TRAINS, WITH_SWITCH, NO_PLACE, 'fault'))}")
    return int(any(counts["fault"] for counts in totals.values()))


if __name__ == "__main__":
    sys.exit(main())
