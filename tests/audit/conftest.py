import pytest

from tests.audit.audits import run_audit


@pytest.fixture(scope="session")
def audit_of_classes(tmp_path_factory):
    return run_audit(tmp_path_factory.mktemp("classes"), separation=0.6)


@pytest.fixture(scope="session")
def audit_of_noise(tmp_path_factory):
    return run_audit(tmp_path_factory.mktemp("noise"), separation=0, channels=96)
