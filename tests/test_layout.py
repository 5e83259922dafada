"""What tests share is in support modules, so that any test file can be moved or removed alone."""

import ast
from pathlib import Path

TESTS = Path(__file__).parent


def imported_names(file):
    """Yields the dotted name of everything that the file imports."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_nothing_imports_a_test_module_and_only_their_own_tests_import_the_benchmarks():
    offences = []
    for file in TESTS.rglob("*.py"):
        for name in imported_names(file):
            package, *rest = name.split(".")
            is_test = package == "tests" and any(part.startswith("test_") for part in rest)
            is_benchmark = package == "benchmarks" and not file.is_relative_to(TESTS / "benchmarks")
            if is_test or is_benchmark:
                offences.append(f"{file.relative_to(TESTS)} imports {name}")
    assert offences == []
