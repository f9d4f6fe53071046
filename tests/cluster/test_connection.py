import pytest

import edcap_dist as ed


@pytest.mark.parametrize("url", ["http://127.0.0.1:8265", "ray://127.0.0.1:10001"])
def test_a_url_is_sent_to_submit(url, monkeypatch):
    with pytest.raises(ed.InputError, match="edcap-dist submit"):
        ed.Cluster(url)
    monkeypatch.setenv("RAY_ADDRESS", url)
    with pytest.raises(ed.InputError, match="RAY_ADDRESS"), ed.Cluster("auto"):
        pass
