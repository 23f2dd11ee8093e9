import ast
import json
import re
import runpy
import shlex
import shutil
import textwrap
from functools import partial
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from typer.main import get_command

from fedsim.cli import app

COURSE = Path(__file__).parents[2] / "course"
SOLUTIONS = sorted(COURSE.glob("solutions/*.ipynb"))
ANSWERS = runpy.run_path(str(Path(__file__).with_name("other_answers.py")))
each_lab = pytest.mark.parametrize("path", SOLUTIONS, ids=lambda path: path.stem)


def cells(path, kind):
    found = json.loads(path.read_bytes())["cells"]
    return [("".join(c["source"]), c["metadata"]) for c in found if c["cell_type"] == kind]


def answered(source, body):
    """An exercise's cell with another answer in its first gap."""
    gap = re.search(r"^( *)### BEGIN.*?END SOLUTION", source, re.S | re.M)
    return source.replace(gap[0], textwrap.indent(body, gap[1]))


@each_lab
def test_lab_is_its_solution_without_the_answers(path):
    build = runpy.run_path(str(COURSE / "build.py"))["without_answers"]
    lab = (COURSE / "labs" / path.name).read_text(encoding="utf-8")
    assert lab == build(path.read_text(encoding="utf-8")), "run course/build.py"
    assert "SOLUTION" not in lab
    assert lab.count("your code here") >= lab.count('"check"') == lab.count("### Exercise") >= 3


@each_lab
def test_every_check_has_fresh_inputs_and_every_failure_a_hint(path):
    for source, metadata in cells(path, "code"):
        if "check" in metadata.get("tags", ()):
            assert re.search(r"fresh|random", source)
            assert all(n.msg for n in ast.walk(ast.parse(source)) if isinstance(n, ast.Assert))


@each_lab
def test_suggested_commands_work_from_the_copied_folder(path, command, tmp_path):
    text = "\n".join(source for source, _ in cells(path, "markdown"))
    for line in re.findall(r"^    fedsim (.*)", text, re.M):
        name, *arguments = shlex.split(line)
        assert name in get_command(app).commands
        if name in ("configs", "new"):
            assert command(name, *arguments)[0] == 0
        assert all((tmp_path / file).exists() for file in arguments if file.endswith(".yaml"))
    assert "`fedsim" not in "".join(re.findall(r"`[^`\n]*configs/", text))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:FigureCanvasAgg", "ignore::RuntimeWarning")
@each_lab
def test_checks_pass_right_answers_and_explain_wrong_ones(path, tmp_path, monkeypatch):
    shutil.copy(COURSE / "labs/recorded_answers.json", tmp_path)
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    seeded = partial(lambda make, seed=0: make(seed), np.random.default_rng)
    monkeypatch.setattr(np.random, "default_rng", seeded)
    code, names = cells(path, "code"), {}
    for (source, metadata), (check, _) in zip(code, [*code[1:], ("", {})], strict=True):
        if "BEGIN SOLUTION" in source:
            exercise = re.findall(r"^(?:def|class) (\w+)", source.partition("###")[0], re.M)[-1]
            for body, hint in ANSWERS["WRONG"][exercise].items():
                with pytest.raises(AssertionError, match=re.escape(hint)):
                    exec(f"{answered(source, body)}\n{check}", dict(names))
            if body := ANSWERS["ALSO_RIGHT"].get(exercise):
                exec(f"{answered(source, body)}\n{check}", dict(names))
        exec(f"{source}\n{metadata.get('reduced', '')}", names)
    matplotlib.pyplot.close("all")


@pytest.mark.slow
@pytest.mark.engine  # a kernel talks over loopback
def test_a_lab_shows_pictures_and_the_report_in_a_real_kernel(tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(SOLUTIONS[1], as_version=4)
    nbformat.validate(notebook)
    nbclient.execute(notebook, cwd=tmp_path, timeout=1200, startup_timeout=1200)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 3
    assert "learned which words were used" in outputs[-1].data["text/html"]
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
