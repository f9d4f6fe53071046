"""Each public name has a visible signature, and a numpydoc docstring with an example that runs."""

import doctest
import inspect
import re

import pytest

import edcap_dist as ed

EXPORTS = {name: getattr(ed, name) for name in ed.__all__}


def public_callables():
    for name, export in EXPORTS.items():
        if inspect.isfunction(export):
            yield name, export
        for member, value in (
            inspect.getmembers(export, inspect.isfunction) if inspect.isclass(export) else ()
        ):
            if value.__module__.startswith("edcap_dist") and (member == "__init__" or member[0] != "_"):
                yield f"{name}.{member}", value


def test_no_public_signature_hides_a_keyword_or_a_type():
    assert not [
        f"{name}: {each}"
        for name, function in public_callables()
        for each in inspect.signature(function).parameters.values()
        if each.kind is each.VAR_KEYWORD or (each.annotation is each.empty and each.name != "self")
    ]


@pytest.mark.parametrize("name", EXPORTS)
def test_each_exported_name_has_an_example(name):
    _, heading, examples = inspect.cleandoc(EXPORTS[name].__doc__).partition("\nExamples\n--------\n")
    assert heading and doctest.DocTestParser().get_examples(examples)


@pytest.mark.parametrize("name", [name for name, export in EXPORTS.items() if inspect.isfunction(export)])
def test_functions_describe_their_parameters_and_results(name):
    text, signature = inspect.getdoc(EXPORTS[name]), inspect.signature(EXPORTS[name])
    assert ("\nReturns\n-------\n" in text) == (signature.return_annotation is not None)
    section = re.search(r"\nParameters\n-{10}\n(.*?)\n\n\w+\n-", text, re.DOTALL)[1]
    described = {
        each
        for names in re.findall(r"^\w[\w, ]*", section, re.MULTILINE)
        for each in re.findall(r"\w+", names)
    }
    # A docstring may leave the rest to that of a function with the same keywords.
    other = re.search(r"not described here are as in `(\w+)`", text)
    elsewhere = set(inspect.signature(EXPORTS[other[1]]).parameters) if other else set()
    assert set(signature.parameters) - elsewhere <= described <= set(signature.parameters)


def docstrings_with_examples():
    """Of the exported names and of their public members, each once however many classes inherit it."""
    found = {export.__doc__: name for name, export in EXPORTS.items()}
    for name, export in EXPORTS.items():
        for base in getattr(export, "__mro__", ()):
            if base.__module__.startswith("edcap_dist"):
                for member in vars(base):
                    found.setdefault(
                        getattr(getattr(base, member, None), "__doc__", None), f"{name}.{member}"
                    )
    return [pytest.param(text, id=name) for text, name in found.items() if text and ">>>" in text]


@pytest.mark.parametrize("text", docstrings_with_examples())
def test_the_examples_run_as_a_user_would_paste_them(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = doctest.DocTestParser().get_doctest(text, {"__name__": "__main__"}, "example", None, 0)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert not doctest.DocTestRunner(optionflags=flags).run(examples).failed
