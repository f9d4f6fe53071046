"""The page on paper, on a narrow screen, in the dark and from the keyboard."""

import json
import re

import numpy as np
import pandas as pd
import pypdfium2
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import edcap_dist as ed

STEM = "customer_account_summary_statistics_"
FEATURES = [f"{STEM}thirty_day_balance", f"{STEM}ninety_day_balance", f"{STEM}segment"]
REGIONS = ["northern", "southern", "western"]
NAMES = [f"credit_risk_production_candidate_{name}" for name in ("plain", "guarded")]


@pytest.fixture(scope="module")
def audit():
    """A comparison in which every name is long, and its attack."""
    random = np.random.default_rng(0)
    X = pd.DataFrame(random.normal(size=(600, 1)) + random.normal(0, 0.1, (600, 2)), columns=FEATURES[:2])
    X[FEATURES[2]] = random.choice([f"Enterprise customers, {each} division" for each in REGIONS], 600)
    y = np.where(X[FEATURES[0]] > 0, "Approved subject to a review", "Approved subject to a deposit")
    columns = make_column_transformer((OneHotEncoder(), FEATURES[2:]), remainder="passthrough")
    plain = make_pipeline(columns, LogisticRegression()).fit(X[:400], y[:400])
    models = dict(zip(NAMES, [plain, ed.Guard(plain).fit(X[:400], y[:400])], strict=True))
    compared = ed.compare(models, X[:400], y[:400], test=(X[400:], y[400:]), cells=40, engine="black-box")
    return compared, ed.attack(models, X[400:], y[400:], method="one-feature", steps=2)


@pytest.fixture
def page(show, audit):
    return show(audit[0], attacks=audit[1])


def squeezed(text):
    return re.sub(r"\W", "", text)


def test_print_has_a_few_complete_pages_in_colour(page, audit):
    compared = audit[0]
    page.emulate_media(color_scheme="dark")
    sheets = list(pypdfium2.PdfDocument(page.pdf(format="A4")))
    texts = [sheet.get_textpage().get_text_bounded() for sheet in sheets]
    assert len(sheets) <= 5 and "Reviewed by" in texts[-1] and "accepts least" in texts[0]
    printed = squeezed("".join(texts))
    assert all(
        squeezed(each.text) in printed for report in compared.values() for each in report.verdict.summary
    )
    # The last columns of the widest tables.
    assert all(squeezed(f"{each.recall:.3f} {each.f_score:.3f}") in printed for each in compared.values())
    assert squeezed(f"{compared[NAMES[1]].recall:.3f} {compared[NAMES[1]].excess:,.2f}") in squeezed(texts[0])

    [sheet] = (
        sheet for sheet, text in zip(sheets, texts, strict=True) if "no answer" in text and "ringed" in text
    )
    text, pixels = sheet.get_textpage(), np.array(sheet.render().to_pil().convert("RGB"), int)
    left, bottom, _, top = text.get_charbox(
        text.search("class Approved subject to a deposit", text.search("ringed").get_next()[0]).get_next()[0]
    )
    red, _, blue = pixels[round(sheet.get_height() - (top + bottom) / 2), round(left - 9)]
    assert blue - red > 50 and pixels[0, 0].min() == 255 and np.median(pixels) == 255


def test_a_narrow_screen_keeps_names_beside_their_figures(page):
    page.set_viewport_size({"width": 390, "height": 700})
    page.evaluate("document.querySelectorAll('details').forEach((each) => (each.open = true))")
    page.evaluate("document.querySelectorAll('.scroll').forEach((each) => (each.scrollLeft = 1e4))")
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert page.locator("article:visible .classes .scroll").first.evaluate("(each) => each.scrollLeft") > 100
    hidden = """(all) => all.filter((each) => {
        const box = each.getBoundingClientRect();
        return box.left < 0 || box.right > 390 || each.scrollWidth > each.clientWidth + 1;
    }).map((each) => each.textContent)"""
    shown = (
        "tbody th:visible, .ranking td, .stacks td, td:last-child:visible, figcaption:visible, nav a:visible"
    )
    assert page.locator(shown).count() > 50 and not page.locator(shown).evaluate_all(hidden)


def test_long_names_stay_distinct_and_every_level_has_a_tick(page):
    pictures = page.locator("article:visible .pictures")
    assert pictures.locator("[name=up] option").all_inner_texts() == [
        f"…{each[len(STEM) :]}" for each in FEATURES
    ]
    pictures.locator("[name=across]").select_option(index=0)
    pictures.locator("[name=up]").select_option(index=2)
    figure = pictures.locator(".slices figure").first
    assert figure.locator(".up bdi").all_inner_texts() == [f"…{each}…" for each in REGIONS]
    assert figure.locator(".across bdi").all_inner_texts() == ["-2", "0", "2"]
    assert FEATURES[0] in figure.inner_text() and FEATURES[2] in figure.inner_text()


def test_the_keyboard_reaches_everything_and_the_focus_is_never_hidden(page, audit):
    is_seen = """() => {
        const focused = document.activeElement, box = focused.getClientRects()[0];
        const there = document.elementFromPoint(box.left + box.width / 2, box.top + box.height / 2);
        return [focused.tagName, focused.contains(there) && getComputedStyle(focused).outlineStyle !== "none"];
    }"""
    stops = page.locator(":is(a, button, select, summary, canvas[tabindex]):visible").count()
    seen = []
    for key in ["Tab"] * stops + ["Shift+Tab"] * (stops - 1):
        page.keyboard.press(key)
        seen.append(page.evaluate(is_seen))
    assert {tag for tag, _ in seen} == {"A", "BUTTON", "SELECT", "SUMMARY", "CANVAS"}
    assert all(visible for _, visible in seen)

    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    article = page.locator("article:visible")
    assert article.locator("h2").inner_text() == NAMES[0]
    article.locator("button").first.press("Enter")
    article.get_by_text("Copied").wait_for()
    copied, expected = (
        json.loads(page.evaluate("navigator.clipboard.readText()")),
        audit[0][NAMES[0]].counterexamples(100),
    )
    assert copied in expected[FEATURES].to_dict("records")

    article.locator("[name=across]").select_option(index=0)
    article.locator(".slices canvas").first.focus()
    answers = []
    for key, times in (("ArrowLeft", 1), ("ArrowRight", 20)):
        for _ in range(times):
            page.keyboard.press(key)
        answers.append(article.locator(".readout").first.inner_text().rpartition(" ")[2])
    assert answers == ["deposit", "review"]


def test_the_dark_theme_has_light_text_on_a_dark_ground(page):
    colours = (
        "(each) => ['color', 'backgroundColor'].map((name) => getComputedStyle(each)[name].match(/\\d+/g))"
    )
    for theme, sign in (("light", -1), ("dark", 1)):
        page.emulate_media(color_scheme=theme)
        text, ground = np.array(page.locator("section").first.evaluate(colours), int).mean(axis=1)
        assert sign * (text - ground) > 180
