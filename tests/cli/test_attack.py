import json

import pandas as pd
from sklearn.datasets import load_iris

import edcap_dist as ed
from edcap_dist.cli.main import main


def test_the_command_gives_what_python_gives(capsys, tmp_path):
    X, y = load_iris(return_X_y=True, as_frame=True)
    models = {"bits": ed.RMAggNet(epochs=40).fit(X, y), "plain": ed.MLP(epochs=40).fit(X, y)}
    files, saved = [str(tmp_path / f"{name}.safetensors") for name in models], tmp_path / "rows.parquet"
    for model, file in zip(models.values(), files, strict=True):
        ed.save_model(model, file)
    flags = [
        "--method",
        "l2-pgd",
        "--epsilons",
        "0.1,0.2",
        "--sweep",
        "--surrogate",
        files[1],
        "-o",
        str(saved),
    ]
    assert main(["attack", "sklearn:iris", *files, *flags, "--json"]) == 0
    bits, plain = map(json.loads, capsys.readouterr().out.splitlines())
    table = ed.attack(files[0], X, y, method="l2-pgd", epsilons=[0.1, 0.2], sweep=True, surrogate=files[1])
    pd.testing.assert_frame_equal(pd.DataFrame(bits["results"]), table, check_dtype=False)
    assert [line["threshold"] for line in plain["results"]] == [None, None]
    assert pd.read_parquet(saved)["attack.model"].value_counts().to_dict() == {"bits": 300, "plain": 300}
    assert (
        main(["attack", "sklearn:iris", *files, *flags]) == 2 and "exists already" in capsys.readouterr().err
    )
    assert main(["attack", "sklearn:iris", files[0], "--method", "one-feature", "--epsilon", "0.05"]) == 0
    assert "6,000" in capsys.readouterr().out
