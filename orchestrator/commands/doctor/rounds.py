"""Examining this machine, or every node of a cluster."""

import socket

from orchestrator.commands.doctor.examination import SECONDS_FOR_EACH, examine
from orchestrator.spec.diagnosis import Diagnosis, Finding
from orchestrator.spec.errors import first_words
from orchestrator.spec.events import Listener, Phase

_SEE_THERE = "Run 'orchestrator doctor' on that node."


def diagnose(address: str | None, emit: Listener) -> Diagnosis:
    if address is None and not _is_in_a_cluster():
        findings = examine(lambda subject: emit(Phase(title=f"Trying {subject}")))
        return Diagnosis(nodes={socket.gethostname(): findings})
    from orchestrator.cluster.ray.connect import connected

    with connected(address):
        return _on_every_node(emit)


def _is_in_a_cluster() -> bool:
    try:
        from orchestrator.cluster.ray.connect import is_in_a_cluster
    except ImportError:  # the versions will show why
        return False
    return is_in_a_cluster()


def _on_every_node(emit: Listener) -> Diagnosis:
    from orchestrator.cluster import software
    from orchestrator.cluster.ray.calls import ANSWER_SECONDS, address_of, answers, result_of, start_on
    from orchestrator.cluster.ray.inspection import difference
    from orchestrator.cluster.ray.nodes import offers

    nodes = list(offers())
    here = software.versions(software.LIBRARIES)
    emit(Phase(title=f"Trying what is installed on {len(nodes)} node(s)"))
    found = answers({node: start_on(node, software.versions, software.LIBRARIES) for node in nodes}, ANSWER_SECONDS)
    # Asking for no GPU, the tasks see them all and wait for no job that holds them.
    calls = {node: start_on(node, examine) for node, there in found.items() if there[software.PACKAGE]}
    results: dict[str, list[Finding]] = {}
    for node in nodes:
        name = address_of(node)
        if name in results:
            name = f"{name} ({node[:8]})"
        findings = results[name] = []
        problem = node in found and difference(here, found[node], [])
        if problem:
            findings.append(Finding(subject="agreement", state="broken", detail=f"it {problem}"))
        try:
            if node in calls:
                findings += result_of(calls[node], 3 * SECONDS_FOR_EACH)
        except Exception as error:  # Ray's, or that of a library that cannot be imported there
            findings.append(Finding(subject="node", state="broken", detail=first_words(error), remedy=_SEE_THERE))
        if not findings:
            findings.append(Finding(subject="node", state="broken", detail="it does not answer", remedy=_SEE_THERE))
    return Diagnosis(nodes=results)
