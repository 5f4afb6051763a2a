import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    """Keep the tests out of the user's own lossbook folder."""
    folder = tmp_path_factory.mktemp("home")
    os.environ["LOSSBOOK_HOME"] = str(folder)
    return folder


@pytest.fixture(scope="session")
def reference_data():
    folder = os.environ.get("LOSSBOOK_REFERENCE_DATA")
    if not folder:
        pytest.skip("set LOSSBOOK_REFERENCE_DATA to the folder of reference corpora")
    return Path(folder).absolute()
