from pathlib import Path

import numpy as np
import pytest

import edcap_dist as ed
from edcap_dist.files.recipes import build_estimator

RECIPES = sorted((Path(__file__).parents[2] / "models").glob("*.toml"))
ROW_SHAPES = {
    "iris": (4,),
    "seeds": (7,),
    "enae": (3,),
    "mnist": (1, 8, 8),
    "emnist": (1, 8, 8),
    "cifar10": (3, 8, 8),
}


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.stem)
def test_every_recipe_trains(path):
    model = build_estimator(path)
    # The same members, but few of them and briefly.
    smaller = {"epochs": 1, "m": 1, "r": 1, "n_members": 1, "attack_steps": 1}
    family = path.stem.split("-")[0]
    if family in ("emnist", "cifar10") and model.kind != "ensemble":
        # These networks are large, and the set's ensemble trains the same one.
        assert model.network == build_estimator(path.with_stem(f"{family}-ensemble")).network
        smaller["network"] = "mnist"
    model.set_params(**{name: value for name, value in smaller.items() if name in model.get_params()})
    X = np.random.default_rng(0).random((12, *ROW_SHAPES[family]))
    assert set(model.fit(X, np.arange(12) % 3).predict(X)) <= {-1, 0, 1, 2}


@pytest.mark.parametrize("kind", [ed.EnAE, ed.MLP, ed.RMAggNet, ed.Ensemble, ed.CCAT])
def test_a_built_in_name_gives_the_defaults(kind):
    for name in (kind.__name__, kind.__name__.lower()):
        model = build_estimator(name)
        assert (type(model), model.get_params()) == (kind, kind().get_params())


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_file_and_a_mapping_say_the_same(tmp_path, encoding, newline):
    path = tmp_path / "recipe.toml"
    text = '# Größe\nkind = "enae"\nlayers = [[3, 2], [4], [5]]\nlearning_rate = 1\n'
    path.write_text(text, encoding, newline=newline)
    keys = {"layers": [[3, 2], [4], [5]], "learning_rate": 1}
    expected = ed.EnAE(**keys).get_params()
    assert (
        build_estimator(path).get_params()
        == build_estimator({"kind": "enae", **keys}).get_params()
        == expected
    )


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"epochs = 3", "has no kind"),
        (b'kind = "svm"', "kind cannot be 'svm'"),
        (b'kind = "enae"\nepoch = 3', "no parameter 'epoch'. Did you mean 'epochs'"),
        (b'kind = "enae"\ntau = 0.5', "no parameter 'tau'. It takes activation"),
        (b'kind = "enae"\nepochs = "3"', "epochs cannot be '3'"),
        (b'kind = "enae"\nepochs = true', "epochs cannot be True"),
        (b'kind = "mlp"\nlayers = [3, 0]', r"layers cannot be \[3, 0\]"),
        (b'kind = "mlp"\nrandom_state = "x"', "random_state cannot be 'x'"),
        (b'kind = "rmaggnet"\nm = 4\ncorrect = 4', "correct is 4"),
        (b'kind = "ccat"\nnetwork = 3', "network cannot be 3"),
        (b'kind = "ccat"\nconfidence = 0,7', "not valid TOML.*line 2"),
        ('kind = "cat"'.encode("utf-16"), "kind cannot be 'cat'"),
    ],
)
def test_a_wrong_recipe_is_refused_with_the_file_and_the_key(tmp_path, contents, message):
    (tmp_path / "wrong.toml").write_bytes(contents)
    with pytest.raises(ed.InputError, match=rf"wrong\.toml.*{message}"):
        build_estimator(tmp_path / "wrong.toml")


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(ed.InputError, match="built-in names: enae, mlp, rmaggnet, ensemble, ccat"):
        build_estimator("rmagnet")
