"""The page in a real browser that has no network."""

import csv
import io
import re

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import ndimage

import edcap_dist as ed

FEATURES = ["<script>alert(1)</script>", "=1+1", "花びらの長さ", 'طول"><img src=x onerror=alert(2)>']
CLASSES = ["</script><b>bold</b>", "=cmd|' /C calc'!A0", "Щ&amp;"]
MODELS = ["<i>corner</i>", "everything"]
BLUE, ORANGE, GREEN, WHITE = (0, 114, 178), (230, 159, 0), (0, 158, 115), (255, 255, 255)
HATCHED = "hatched"


def everything(points):
    return np.array(CLASSES)[np.where(points[:, 0] < 0.25, 0, np.where(points[:, 3] < 0.5, 1, 2))]


def corner(points):
    return np.where(points[:, 2] > 0.75, "none", everything(points))


POINTS = np.random.default_rng(0).random((90, 4)) * [1, 0.3, 0.5, 1]
ROWS, LABELS = pd.DataFrame(POINTS, columns=FEATURES), everything(POINTS)
ON_ROWS = {"X": ROWS, "y": LABELS, "test": (ROWS, LABELS), "reject_label": "none"}


def grid(cells):
    return ed.Grid(dict.fromkeys(FEATURES, (0, 1)), cells)


def pixels_of(canvas):
    return np.array(Image.open(io.BytesIO(canvas.screenshot())).convert("RGB"), float)


def colours(canvas, *places):
    pixels = pixels_of(canvas)
    return [colour_at(pixels, *place) for place in places]


def colour_at(pixels, across, up):
    """The nearest of the four colours to the middle one of a patch, which no row's dot can change."""
    row, column = int((1 - up) * len(pixels)), int(across * len(pixels))
    patch = pixels[row - 12 : row + 12, column - 12 : column + 12]
    tint = 255 - np.median(patch, axis=(0, 1))
    likeness = {
        each: tint @ (shade := 255 - np.array(each)) / np.linalg.norm(shade) for each in (BLUE, ORANGE, GREEN)
    }
    if tint.max() > 8:
        return max(likeness, key=likeness.get)
    return HATCHED if np.mean(patch.max(axis=2) < 240) > 0.05 and np.ptp(patch, axis=2).max() < 16 else WHITE


@pytest.fixture(scope="module")
def compared():
    return ed.compare(dict(zip(MODELS, (corner, everything), strict=True)), **ON_ROWS, grid=grid(8))


def test_names_stay_text(show, compared):
    attack = ed.attack(corner, ROWS, LABELS, method="one-feature", per_class=True, reject_label="none")
    page = show(compared, attacks={"<u>probe</u>": attack})
    page.locator("article:visible .cards summary").first.click()
    shown = page.locator("body").inner_text()
    assert all(name in shown for name in (*FEATURES, *CLASSES, *MODELS, "<u>probe</u>"))
    assert page.locator("script").count() == 1 and not page.locator("b, u, img, h2 i").count()
    assert page.locator("article:visible [name=across] option").all_inner_texts()[:3] == FEATURES[:3]
    assert all(name in page.locator("#attacks").inner_text() for name in CLASSES)

    with page.expect_download() as download:
        page.locator("article:visible a[download]").click()
    assert download.value.suggested_filename == "i-corner-i-counterexamples.csv"
    header, *lines = csv.reader(io.StringIO(download.value.path().read_text(encoding="utf-8-sig")))
    assert header[:4] == [FEATURES[0], "'=1+1", *FEATURES[2:]]
    answers = corner(np.array([line[:4] for line in lines], float))
    assert [line[4] for line in lines] == ["'" * name.startswith("=") + name for name in answers]


def test_the_pictures_follow_the_chosen_features_and_model(show, compared):
    page = show(compared)
    article = page.locator("article:visible")
    first_slice, projections = article.locator(".slices canvas").first, article.locator(".projections canvas")

    def choose(across, up):
        article.locator("[name=across]").select_option(index=across)
        article.locator("[name=up]").select_option(index=up)

    article.locator(".pictures summary").click()
    choose(0, 3)
    assert colours(first_slice, (0.1, 0.9), (0.8, 0.2), (0.8, 0.8)) == [BLUE, ORANGE, GREEN]
    assert colours(projections.nth(1), (0.8, 0.2), (0.1, 0.2), (0.8, 0.8)) == [ORANGE, WHITE, WHITE]
    choose(2, 0)
    assert colours(first_slice, (0.6, 0.1), (0.9, 0.1)) == [BLUE, HATCHED]
    first_slice.hover(position={"x": first_slice.bounding_box()["width"] - 9, "y": 9})
    assert article.locator(".readout").first.inner_text().endswith(": no answer")
    assert "Accepts 75% of the box" in article.inner_text()

    page.locator("#comparison").get_by_role("link", name="everything").click()
    assert "Never rejects" in article.inner_text() and colours(first_slice, (0.9, 0.1)) == [BLUE]
    page.reload()
    assert page.url.endswith("#model-everything") and article.locator("h2").inner_text() == "everything"


def test_rows_of_one_level_are_all_seen_and_a_class_is_not_taken_for_a_rejection(show):
    rows = pd.DataFrame({"island": ["Biscoe"] * 12 + ["Dream", "Torgersen"], "sex": ["f"] * 13 + [None]})
    labels = ["rejected"] * 12 + ["kept"] * 2

    def model(x):
        return np.where(x[:, 0] == "Biscoe", "rejected", np.where(x[:, 1] == "f", "kept", "none"))

    page = show(ed.scan(model, rows, labels, reject_label="none"))
    assert page.locator(".legend bdi").all_inner_texts() == ["class kept", "class rejected", "no answer"]
    page.locator(".pictures summary").click()
    volume = page.locator(".projections figure").last
    assert set(volume.locator(".ticks bdi").all_inner_texts()) == {*rows.island, "f", "missing"}
    assert ndimage.label(pixels_of(volume.locator("canvas")).max(axis=2) < 70)[1] == 12


def test_an_estimate_of_a_vast_grid_has_the_same_page_at_the_same_size(show, compared, tmp_path):
    compared[MODELS[0]].to_html(small := tmp_path / "small.html")
    ed.estimate(corner, **ON_ROWS, grid=grid(10**5), samples=5000, store=tmp_path / "store")
    page = show(ed.open_scan(tmp_path / "store"))
    assert "ESTIMATE" in page.inner_text(".grid") and page.locator("canvas").count() == 6
    assert (tmp_path / "audit.html").stat().st_size == pytest.approx(small.stat().st_size, rel=0.02)


IMAGES = np.random.default_rng(0).random((30, 1, 6, 6))
MIXED = pd.DataFrame({"site": np.array(["a", "b", "c"])[np.arange(90) % 3], "size": POINTS[:, 0]})
ODD_SCANS = {
    "no rows": (lambda: ed.scan(everything, grid=grid(3), classes=CLASSES), 4, 0),
    "one feature": (lambda: ed.scan(lambda x: x[:, 0] > 0.5, POINTS[:, :1], POINTS[:, 0] > 0.5), 4, 0),
    "one cell": (lambda: ed.scan(lambda x: x[:, 0] > 0, np.ones((5, 2)), [True] * 5), 0, 0),
    "levels": (lambda: ed.scan(lambda x: x[:, 0], MIXED, MIXED.site), 6, 0),
    "many classes": (
        lambda: ed.scan(lambda x: x[:, 0].astype(int), np.c_[:40.0:0.5], np.arange(80) // 2),
        24,
        0,
    ),
    "images": (
        lambda: ed.scan(lambda x: x[:, 0, 0, 0] > 0.5, IMAGES, IMAGES[:, 0, 0, 0] > 0.5, samples=2000),
        4,
        1,
    ),
}


@pytest.mark.parametrize("name", ODD_SCANS)
def test_every_kind_of_scan_has_a_page(show, name):
    scan, canvases, has_images = ODD_SCANS[name]
    page = show(scan())
    assert (
        page.locator("canvas").count() == canvases and bool(page.locator(".cards img").count()) == has_images
    )
    assert (
        not re.search(r"(?<!that is )NaN|\bnan\b|None(?! was)", page.inner_text("body"))
        and page.locator(".verdict li").count()
    )


def test_a_notebook_shows_names_as_text(browser, compared):
    page = browser.new_context(offline=True).new_page()
    page.set_content(compared._repr_html_())
    assert all(name in page.inner_text("body") for name in (*CLASSES, *MODELS, "Never rejects"))
    assert not page.locator("script, b, i").count()
