"""The findings of `doctor`, for people."""

from orchestrator.data.rows import printable_lines
from orchestrator.spec.diagnosis import Diagnosis


def describe_diagnosis(diagnosis: Diagnosis) -> str:
    lines = []
    for node, findings in diagnosis.nodes.items():
        lines.append(node)
        for finding in findings:
            lines.append(f"  {finding.state:7} {finding.subject:18} {finding.detail}")
            if finding.remedy:
                lines.append(f"{'':29}{finding.remedy}")
    verdict = "Nothing is wrong." if diagnosis.healthy else "Mend what is broken, and run this again."
    return printable_lines("\n".join([*lines, "", verdict]))
