"""What inputs and outputs are called."""

from lossbook.flows.inputs import Inputs
from lossbook.store.folder import Store


def test_folders_that_differ_in_bytes_that_are_not_utf8_keep_their_own_names_and_origins(tmp_path):
    inputs = Inputs(Store.find(tmp_path / "store"), tmp_path, {})
    paths = [tmp_path / name / "set" for name in ("caf\udce9", "caf\udce8", "caf?", "café")]
    names = ["caf\\xe9/set", "caf\\xe8/set", "caf?/set", "café/set"]
    assert [inputs.name_of(path) for path in paths] == names
    assert [inputs.origin_of(path) for path in paths] == [f"{tmp_path.resolve()}/{name}" for name in names]
