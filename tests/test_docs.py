"""Runs the examples of the README and of each page, in order, in an empty folder."""

import doctest
import re
import shlex
import shutil
import tomllib
from pathlib import Path

import pytest

import edcap_dist as ed
from edcap_dist.cli.main import main
from edcap_dist.cli.parser import build_parser
from edcap_dist.files.recipes import build_estimator

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# These take a cloud, a GPU or minutes, so each is run where it says, or only checked to exist.
ELSEWHERE = {
    "make demo": "tests/job/test_jobs.py",
    "make test": ".ci/run",
    "make bench": "Makefile",
    "make gpu": "tests/test_gpu_command.py",
    "ray ": "tests/cluster/test_deployment.py",
    "edcap-dist submit": "tests/cluster/test_submit.py",
    **{
        f"edcap-dist {name} wine": "tests/cluster/test_shared_cluster.py"
        for name in ("status", "stop", "fetch")
    },
    "edcap-dist run jobs/papers/": "tests/job/test_papers.py",
}


def run_command(line, capsys):
    words = shlex.split(line, comments=True)
    if words[0] == "edcap-dist":
        arguments, file = (words[1:-2], words[-1]) if ">" in words else (words[1:], None)
        build_parser().parse_args(arguments)
    if covered := next((path for start, path in ELSEWHERE.items() if line.startswith(start)), None):
        assert (ROOT / covered).exists()
    elif words[:2] == ["python", "-m"]:
        assert (ROOT / words[2].replace(".", "/")).with_suffix(".py").exists()
    elif "pytest" in words:
        assert (ROOT / words[-1]).exists()
    else:
        assert words[0] == "edcap-dist", f"nothing runs {line}"
        assert main(arguments) == 0, capsys.readouterr().err
        if file:
            Path(file).write_text(capsys.readouterr().out)


def run_block(language, code, names, capsys):
    if language == "python" and code.startswith(">>>"):
        examples = doctest.DocTestParser().get_doctest(code, names, "example", None, 0)
        assert not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(examples).failed
    elif language == "python":
        exec(code, names)
    elif language == "console":
        for line in re.findall(r"^\$ (.*)", code, re.MULTILINE):
            capsys.readouterr()
            run_command(line, capsys)
    elif language == "toml" and (name := re.match(r"# (\S+\.toml)\n", code)):
        Path(name[1]).write_text(code)
    elif language == "toml":
        build_estimator(tomllib.loads(code))
    else:
        assert language == "text"


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_the_examples_run(page, tmp_path, monkeypatch, capsys, request):
    monkeypatch.chdir(tmp_path)
    blocks, names = BLOCK.findall(page.read_text()), {"__name__": "__main__"}
    if any(language == "python" and "s3://" in code for language, code in blocks):
        bucket = str(request.getfixturevalue("bucket")).rstrip("/")
        blocks = [(language, code.replace("s3://lab", bucket)) for language, code in blocks]
        monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
    for folder in ("jobs", "models"):
        shutil.copytree(ROOT / folder, folder, ignore=shutil.ignore_patterns("data", "*.safetensors"))
    for before, (language, code) in zip([("", ""), *blocks], blocks, strict=False):
        printed = capsys.readouterr().out
        # Text after an example is what it prints.
        if language == "text" and before[0] == "python":
            assert code.split() == printed.split()
        run_block(language, code, names, capsys)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], (
                name
            )


def test_the_references_list_every_name_command_and_option():
    from edcap_dist.attacks.options import AttackOptions
    from edcap_dist.core import options
    from edcap_dist.job.definition import AttackEntry, Job, ModelEntry

    def mentioned(*pages):
        return set(
            re.findall(r"[\w-]+", " ".join(re.findall(r"`([^`\n]+)`", "".join(map(Path.read_text, pages)))))
        )

    docs = ROOT / "docs"
    assert set(ed.__all__) <= mentioned(docs / "api.md")
    commands = re.search(r"{(.*?)}", build_parser().format_usage())[1].split(",")
    assert set(commands) <= mentioned(docs / "commands.md")
    keys = {key for kind in (Job, ModelEntry, AttackEntry) for key in kind.__struct_fields__}
    assert keys - set(AttackOptions.__struct_fields__) <= mentioned(docs / "jobs.md")
    kinds = [kind for kind in options.Options.__subclasses__() if kind.__module__.endswith("options")]
    assert {key for kind in kinds for key in kind.__struct_fields__} <= mentioned(*PAGES)
