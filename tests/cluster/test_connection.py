import psutil
import pytest

import edcap_dist as ed
from tests.processes import command_line


@pytest.mark.parametrize("url", ["http://127.0.0.1:8265", "ray://127.0.0.1:10001"])
def test_a_url_is_sent_to_submit(url, monkeypatch):
    with pytest.raises(ed.InputError, match="edcap-dist submit"):
        ed.Cluster(url)
    monkeypatch.setenv("RAY_ADDRESS", url)
    with pytest.raises(ed.InputError, match="RAY_ADDRESS"), ed.Cluster("auto"):
        pass


def test_a_folder_too_deep_for_rays_sockets_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path / ("long" * 20)))
    with pytest.raises(ed.RunError, match=r"RAY_TMPDIR.*cannot exceed"), ed.Cluster():
        pass
    assert not [each for each in psutil.Process().children() if "gcs_server" in command_line(each)]
