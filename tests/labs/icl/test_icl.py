import json
import math
import re
import shutil
from copy import copy
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

import fedsim
from fedsim import InputError
from fedsim.labs.icl.fictional import invent
from fedsim.labs.icl.results import Measurement, Results, TaskResults
from fedsim.labs.icl.verdict import judge
from fedsim.models import tiny

METHODS = ["pate_ctgan", "dp_fsg", "dp_opt", "noisy_consensus"]
QUICK = {"epsilons": [4], "shots": [8], "methods": ["noisy_consensus"], "test_rows": 20}


def verdicts(run):
    [task] = Results.read(run).tasks
    return {method: judge(task, method).kind for method in task.methods}


@pytest.fixture(scope="module")
def learned(stand_ins, tmp_path_factory):
    config = {"epsilons": [4], "shots": [8], "test_rows": 40}
    config["methods"] = [{"name": METHODS[0], "rounds": 12, "teachers": 50}, *METHODS[1:]]
    return fedsim.run_icl(config, model=stand_ins["learner"], out=tmp_path_factory.mktemp("icl"))


def test_a_model_that_learns_is_found_to_learn_from_every_method(learned):
    assert verdicts(learned) == dict.fromkeys(METHODS, "learned")


@pytest.mark.slow
@pytest.mark.parametrize(("model", "kind"), [("prior", "prior"), ("guesser", "cannot")])
@pytest.mark.usefixtures("blank_charts")
def test_a_model_that_does_not_learn_gets_its_verdict(model, kind, stand_ins, tmp_path):
    config = {
        "epsilons": 4,
        "shots": 8,
        "test_rows": 40,
        "methods": [{"name": METHODS[0], "rounds": 1}, *METHODS[1:]],
    }
    run = fedsim.run_icl(config, model=stand_ins[model], out=tmp_path)
    assert verdicts(run) == dict.fromkeys(METHODS, kind)
    assert "is not shown to learn this task" in run.report.read_text("utf-8")


@pytest.mark.parametrize(
    ("variant", "epsilon", "seed"),
    [("pseudonym", 8, 0), *product(["reversed", "pseudonym"], [0.01], range(3))],
)
def test_a_lucky_draw_of_noise_does_not_pass_for_learning(
    variant, epsilon, seed, stand_ins, tmp_path, monkeypatch
):
    monkeypatch.setattr("fedsim.labs.report.Report.write", lambda *_: None)  # most of the time

    class Unnamed(type(stand_ins["learner"])):
        def reply(self, prompts, *, max_tokens):
            plain = [
                fedsim.Prompt(
                    tuple(m._replace(content=re.sub(r"x\d", "", m.content)) for m in p.messages),
                    re.sub(r"x\d", "", p.opening),
                )
                for p in prompts
            ]
            return super().reply(plain, max_tokens=max_tokens)

    config = {"seed": seed, "epsilons": epsilon, "shots": 2, "private_rows": 200}
    config |= {"tasks": {"name": "age_income", "variants": ["original", variant]}}
    config |= {"methods": {"name": "dp_fsg", "voters": 50, "rows": 2}}
    run = fedsim.run_icl(config, model=Unnamed(), out=tmp_path)
    assert (verdicts(run)["dp_fsg"] == "learned") == (epsilon > 1)


@pytest.mark.usefixtures("blank_charts")
def test_a_stereotype_about_four_sentences_is_found_to_be_prior(tmp_path):
    class Stereotype(fedsim.ChatModel):
        def reply(self, prompts, *, max_tokens):
            said = [prompt.messages[-1].content for prompt in prompts]
            return [
                "Interested" if ("woman" in s) == ("beauty" in s) else "Not interested"
                for s in said
            ]

    config = {"tasks": "gender_product", "methods": {"name": "dp_opt", "votes": 1}, "shots": 2}
    assert verdicts(fedsim.run_icl(config, model=Stereotype(), out=tmp_path)) == {"dp_opt": "prior"}


@pytest.mark.parametrize(
    ("right", "crossed", "decisions", "kind"),
    [
        (75, 25, 100, "learned"),
        (75, 25, 4, "cannot"),  # the same four prompts, asked often
        (58, 42, 100, "cannot"),  # both variants have the same hundred rows
        (45, 6, 100, "learned"),  # of ten labels
    ],
)
def test_learning_needs_enough_distinct_evidence(right, crossed, decisions, kind):
    counts = {"right": right, "crossed": crossed, "rows": 100, "decisions": decisions}
    variants = "expected", "reversed"
    task = TaskResults(
        **{"name": "t", "labels": ["a", "b"], "variants": variants, "example": "", "notes": []},
        **{"private_rows": 9, "test_rows": 100, "delta": 0.1},
        cells=[
            Measurement(variant=v, method=m, **counts)
            for v in variants
            for m in ("non_private", "m")
        ],
    )
    assert judge(task, "m").kind == kind


def test_scores_stand_beside_zero_shot_and_the_report_states_the_guarantee(learned):
    scores = {(s.metric, s.setting["variant"], s.setting["method"]): s for s in learned.scores}
    assert scores["accuracy", "reversed", "dp_opt"].baseline == 0
    assert scores["accuracy", "expected", "dp_opt"].baseline == 1
    assert scores["naive_bayes", "reversed", "dp_fsg"].value > 0.8
    page = learned.report.read_text("utf-8")
    for words in ("adding or\n  removing one private row", "δ = 1.12e-05", "Gaps"):
        assert words in page
    assert "simulated" not in page


def test_report_is_rebuilt_without_private_files_and_other_commands_refuse(
    learned, command, tmp_path
):
    shutil.copytree(
        learned.path, tmp_path / "copy", ignore=shutil.ignore_patterns("private", "*.html")
    )
    status, output, _ = command("report", "copy")
    assert (status, "DP-OPT: It learned from the private examples." in output) == (0, True)
    assert (tmp_path / "copy/report.html").read_bytes() == learned.report.read_bytes()
    for arguments in (["attack", "copy"], ["extract", "copy"], ["report", "copy", "copy"]):
        status, _, error = command(*arguments)
        assert (status, "kind is icl" in error) == (2, True)


@pytest.mark.slow
@pytest.mark.usefixtures("blank_charts")
def test_an_interrupted_run_resumes_without_asking_again(stand_ins, tmp_path):
    class Flaky(type(stand_ins["learner"])):
        asked, limit = [], 150

        def reply(self, prompts, *, max_tokens):
            if len(self.asked) > self.limit:
                raise KeyboardInterrupt
            self.asked += prompts
            return super().reply(prompts, max_tokens=max_tokens)

    config, model = QUICK | {"epsilons": [4, "inf"], "noise": "seeded"}, Flaky()
    with pytest.raises(KeyboardInterrupt):
        fedsim.run_icl(config, model=model, out=tmp_path / "a")
    assert "This run failed" in (tmp_path / "a/report.html").read_text("utf-8")
    model.limit = math.inf
    with pytest.raises(InputError, match="because seed changed"):
        fedsim.run_icl(config | {"seed": 1}, model=model, out=tmp_path / "a", resume=True)
    resumed = fedsim.run_icl(config, model=model, out=tmp_path / "a", resume=True)
    assert len(model.asked) == len(set(model.asked))
    assert resumed.scores == fedsim.run_icl(config, model=model, out=tmp_path / "b").scores
    json.loads((tmp_path / "a/results.json").read_text("utf-8"), parse_constant=pytest.fail)


@pytest.mark.usefixtures("blank_charts")
def test_each_release_has_secret_noise_of_its_own_which_a_resume_keeps(
    stand_ins, tmp_path, command
):
    (tmp_path / "draw.py").write_text(
        "import fedsim\n"
        "class Draw(fedsim.IclMethod):\n"
        "    def teach(self, study):\n"
        "        return fedsim.Lesson(instruction=str(study.random.random()))\n"
    )
    config = {"methods": f"{tmp_path}/draw.py:Draw", "shots": [1, 2], "test_rows": 4}

    def draws(out, noise="secret", **options):
        more = [] if noise == "secret" else [f"noise={noise}"]
        run = fedsim.run_icl(config, overrides=more, model=stand_ins["prior"], out=out, **options)
        [task] = Results.read(run).tasks
        return [c.released for c in task.cells if (c.method, c.variant) == ("Draw", "expected")]

    first, second = draws("first"), draws("second")
    assert len({*first, *second}) == 8
    assert draws("first", resume=True) == first
    assert draws("seeded", "seeded") == draws("again", "seeded")
    assert "only simulated" in command("report", "seeded")[1]
    assert "only simulated" in (tmp_path / "seeded/report.html").read_text("utf-8")


@pytest.mark.usefixtures("blank_charts")
def test_a_method_in_a_file_is_scored(stand_ins, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import fedsim\n"
        "class Nothing(fedsim.IclMethod):\n"
        "    def teach(self, study):\n"
        "        return fedsim.Lesson(instruction='<b>Think.</b>')\n"
    )
    (tmp_path / "c.yaml").write_text("methods: mine.py:Nothing\ntest_rows: 40")
    run = fedsim.run_icl(tmp_path / "c.yaml", model=stand_ins["learner"], out=tmp_path / "run")
    assert verdicts(run) == {"Nothing": "prior"}
    assert "&lt;b&gt;Think." in run.report.read_text("utf-8")


@pytest.mark.slow
@pytest.mark.usefixtures("blank_charts")
def test_shipped_config_runs_every_method_on_a_local_model(command, root, narrow, monkeypatch):
    monkeypatch.setattr(tiny, "architecture", lambda: copy(narrow.network.config))
    small = ["model=tiny", "test_rows=4", "shots=2", "epsilons=inf", "private_rows=100"]
    small += ["tasks=[{name: gender_product, variants: [expected, reversed, chain_of_thought]}]"]
    small += [
        "methods=[{name: pate_ctgan, rounds: 1}, {name: dp_fsg, voters: 2},"
        " {name: dp_opt, voters: 2, votes: 1, held_out: 0.03}, {name: noisy_consensus, voters: 1}]"
    ]
    status, output, _ = command(
        "icl", root / "configs/labs/icl.yaml", *(f"--set={s}" for s in small)
    )
    assert status == 0
    assert output.count("cannot learn the task") == 4


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("tasks=age", "there is no task 'age'"),
        ("tasks=icu", "needs the eICU demo"),
        ("tasks={name: age_income, variants: expected}", "a verdict needs"),
        ("methods=dp_fgs", "Did you mean 'dp_fsg'"),
        ("methods={name: dp_opt, voters: 0}", "methods.dp_opt.voters"),
        ("epsilons=0", "from 0.01 to 100"),
        ("epsilons=.nan", "from 0.01 to 100"),
        ("shots=0", "above 0"),
        ("shots=256", "Use fewer shots"),
        ("model.name=./nowhere", "cannot load"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(setting, message, tmp_path):
    with pytest.raises(InputError, match=message):
        fedsim.run_icl({}, overrides=[setting], out=tmp_path / "run")
    assert not any(tmp_path.iterdir())


class Biased(fedsim.ChatModel):
    """Follows the nearest example, but so faintly that it always prefers the first label."""

    def reply(self, prompts, *, max_tokens):
        raise NotImplementedError

    def choose(self, prompts, options):
        return [[0.9 + (lift := 0.05 * self.first_label(p, options)), 0.1 - lift] for p in prompts]

    def first_label(self, prompt, options):
        text = prompt.opening or " ".join(message.content for message in prompt.messages)
        *shown, asked = re.findall(
            r"am (\d+) and earn \$(\d+)k a year.(?: I live in)? ?(\w*)", text
        )
        away = [math.dist(map(int, row[:2]), map(int, asked[:2])) for row in shown]
        return bool(shown) and shown[away.index(min(away))][2] == options[0]


@pytest.mark.parametrize("form", ["chat", "completion"])
@pytest.mark.usefixtures("blank_charts")
def test_calibration_uncovers_what_a_biased_model_learned(form, tmp_path):
    config = {"methods": [], "shots": 16, "test_rows": 40, "format": form}
    found = []
    for rows in (0, 12):
        run = fedsim.run_icl(
            config | {"calibration_rows": rows}, model=Biased(), out=tmp_path / str(rows)
        )
        found.append([s.value for s in run.scores if s.setting["method"] == "non_private"])
    assert found[0] == [0.5, 0.5] and min(found[1]) > 0.9


def test_calibration_rows_are_test_rows_and_ignore_their_labels_and_order():
    problem = invent("age_income", private=20, test=40, random=np.random.default_rng(0))
    other = replace(problem.vary("reversed"), private=())
    other = replace(other, test=other.test[::-1])
    first, second = (p.posed(completion=True, calibration_rows=12).task for p in (problem, other))
    assert first.public_rows == second.public_rows
    assert len(set(first.public_rows) & {row.values for row in problem.test}) == 12


def test_an_endpoint_cannot_take_the_completion_format():
    with pytest.raises(fedsim.InputError, match="only conversations"):
        fedsim.run_icl({"format": "completion", "model": {"endpoint": "http://127.0.0.1:1/v1"}})


@pytest.mark.usefixtures("blank_charts")
def test_model_that_names_no_label_is_not_said_to_be_unable_to_learn(tmp_path):
    class Silent(fedsim.ChatModel):
        def reply(self, prompts, *, max_tokens):
            return [""] * len(prompts)

    config = {"methods": "noisy_consensus", "epsilons": 8, "shots": 2, "test_rows": 20}
    run = fedsim.run_icl(config | {"private_rows": 200}, model=Silent(), out=tmp_path)
    assert verdicts(run) == {"noisy_consensus": "unanswered"}
