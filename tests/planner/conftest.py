import pytest

from tests.support.architectures import save_architecture
from tests.support.planning import bare_job


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """published("gpt2", {…}) is a job on a real architecture, with no weights, tokenizer or data."""
    return lambda name, overrides=None: bare_job(save_architecture(tmp_path_factory.mktemp(name), name), overrides)
