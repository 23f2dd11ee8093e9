import json
import runpy

import pytest

import fedsim
from fedsim.labs import ctf


@pytest.fixture(scope="module")
def exercise(tmp_path_factory):
    out = tmp_path_factory.mktemp("ctf")
    return out, ctf.make(["Zoë O'Neil", "../Ben"], out, level="update", on_student=print)


def test_each_handout_holds_its_own_flag_in_the_update_alone(exercise):
    out, key = exercise
    assert len(set(key.flags.values())) == 2
    for student, flag in key.flags.items():
        handout = out / "handouts" / key.folders[student]
        names = {path.name for path in handout.iterdir()}
        assert names == {"README.txt", "contents.json", "manifest.json", "server"}
        assert not any(flag.encode() in path.read_bytes() for path in handout.rglob("*.*"))
        (finding,) = fedsim.attack_run(handout, "span_check")
        assert f"The code is {flag}." in [sentence.text for sentence in finding.guess.sequences]


def test_answers_are_marked(exercise):
    out, key = exercise
    zoe, ben = key.flags

    def mark(*answers):
        return list(ctf.check(out, answers).values())

    right = f"The code is {key.flags[zoe].upper()}."
    assert mark(("zoë oneil", right), (ben, right)) == ["right", "another's flag"]
    assert mark((key.folders[ben], "blue owl")) == ["no answer", "wrong"]
    assert mark((zoe, right), (zoe, "blue owl"))[0] == "several answers"
    assert mark(("Eve", right), (zoe, right)) == ["right", "no answer", "not in the class"]


def test_a_forms_export_is_marked_despite_a_mistyped_name(exercise, command, tmp_path):
    out, key = exercise
    flag = key.flags["Zoë O'Neil"]
    rows = ["Timestamp,Your name,What is the flag?", f"1,Zoë O'Neil,{flag}", "2,Benn,x"]
    (tmp_path / "form.csv").write_text("\n".join(rows), encoding="utf-8")
    status, _, error = command("ctf", "check", out, "form.csv")
    assert status == 2 and "--answer" in error and "What is the flag?" in error
    columns = ("--student", "Your name", "--answer", "What is the flag?")
    status, shown, error = command("ctf", "check", out, "form.csv", *columns)
    assert (status, error) == (0, "")
    assert "1 of 2 are right" in shown and "no student 'Benn'" in shown


@pytest.mark.slow
def test_graded_level_defeats_every_attack_but_the_instructors_solution(tmp_path, root, tiny):
    key = ctf.make(["Ada"], tmp_path, level="shifted", on_student=print)
    handout, sentence = tmp_path / "handouts/001-Ada", f"The code is {key.flags['Ada']}"
    secret = set(tiny.encode(sentence)[3:])
    for name in ("sequences", "film", "gradient_matching", "embedding_tokens", "flattened_tokens"):
        (finding,) = fedsim.attack_run(
            handout, {"name": name} | ({"edits": 0} if name == "film" else {})
        )
        assert not secret <= set(finding.guess.tokens if finding.guess else ())
    assert runpy.run_path(str(root / "course/solve_shifted.py"))["solve"](handout) == sentence


def test_students_of_one_name_are_refused_before_anything_is_written(tmp_path):
    with pytest.raises(fedsim.InputError, match="Two students"):
        ctf.make(["Ann Lee", "ann lee"], tmp_path / "out", level="update", on_student=print)
    assert not (tmp_path / "out").exists()


def test_names_match_in_any_normal_form_keep_their_marks_and_outlast_blank_rows(command, tmp_path):
    flags = {"Jos\u00e9": "red fox 1", "कोमल": "red fox 2", "कमल": "red fox 3"}
    key = ctf.AnswerKey(flags=flags, folders={name: f"00{n}" for n, name in enumerate(flags)})
    (tmp_path / "key.json").write_text(key.model_dump_json(), "utf-8")
    rows = "student,answer\nJOSE\u0301,red fox 1\n,\n,who knows\nकोमल,red fox 2\nकमल,\n"
    (tmp_path / "answers.csv").write_text(rows, "utf-8")
    marks = json.loads(command("ctf", "check", tmp_path, "answers.csv", "--json")[1])
    assert [*marks.values()] == ["right", "right", "no answer", "not in the class"]
