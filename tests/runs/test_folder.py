import json

import pytest

from fedsim import InputError, Run


@pytest.mark.parametrize(
    ("manifest", "message"),
    [(json.dumps({"format_version": 99}), "Upgrade fedsim"), ("{", "damaged")],
)
def test_newer_or_damaged_folder_is_refused(manifest, message, tmp_path):
    (tmp_path / "manifest.json").write_text(manifest)
    with pytest.raises(InputError, match=message):
        Run(tmp_path)
