import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from core.kinds import RM
from harness.inputs.scorers import members_of
from harness.launch.options import LaunchOptions
from harness.receipts.sweep import SweepFolder
from harness.report.reporter import QuietReporter
from harness.sweep.grid import make_grid, plan_sweep, resume_sweep, split_values
from tests.support.calling import call, call_json
from tests.support.command import STORED
from tests.support.errors import assert_refused

ON_CPU = LaunchOptions(cpu_ranks=1, runtime="venv", restarts=2)
WORDS = st.text("ab.-/=é ", min_size=1).map(str.strip).filter(bool)


def grid(*vary, seeds=None, options=ON_CPU):
    return make_grid(RM, None, ["train.epochs=2"], list(vary), seeds, options, QuietReporter())


@given(st.lists(WORDS | st.lists(WORDS | st.just("a,]")).map(json.dumps), min_size=1))
def test_values_split_only_at_the_commas_between_them(values):
    assert split_values(",".join(values)) == values


def test_each_run_has_its_own_values_and_a_settings_seeds_share_a_folder():
    requests = grid("optimizer.lr=1e-3,3e-3", "optimizer.betas=[0.9,0.95],[0.8,0.9]", seeds="7,1").requests()
    found = {
        name: (each.recipe.optimizer.lr, each.recipe.optimizer.betas[0], each.recipe.train.seed)
        for name, each in requests.items()
    }
    assert len({*found.values()}) == 8
    assert found["lr-3e-3_betas-0.8+0.9/seed-7"] == (3e-3, 0.8, 7)
    assert list(grid(seeds="2,1").requests()) == list(grid("train.seed=2,1").requests()) == ["seed-2", "seed-1"]


def test_values_that_look_alike_get_different_folders_inside_the_sweep():
    names = list(grid("data.train=/a/train.jsonl,/b/train.jsonl,/c/TRAIN.jsonl", "data.where=a<`1`,a>`1`").requests())
    assert len({name.lower() for name in names}) == 6 and not any("/" in name for name in names)


@pytest.mark.parametrize(
    ("arguments", "cause", "place"),
    [
        (["--vary", "optimizer.lr"], "not_key_values", "optimizer.lr"),
        (["--vary", "optimizer.lr=1e-3,"], "not_key_values", "optimizer.lr"),
        (["--vary", "optimizer.lr=1e-3,fast"], "bad_value", "optimizer.lr=fast"),
        (["--vary", "optimizer.lr=1e-3,0.001"], "same_run", "optimizer.lr=0.001"),
        (["--vary", "optimizer.lr=1,2", "optimizer.lr=3"], "varied_twice", "optimizer.lr"),
        (["--vary", "loss.beta=0.1,0.2"], "key_of_other_kind", "loss.beta"),
        (["--vary", "data.train=absent.jsonl,other.jsonl"], "no_such_file", "absent.jsonl"),
        (["--vary", "train.seed=1,2", "--seeds", "3"], "varied_twice", "--seeds"),
        (
            ["--vary", "train.epochs=" + ",".join(map(str, range(1, 30))), "--seeds", "1,2,3,4,5,6,7,8,9"],
            "too_many_runs",
            "261 runs",
        ),
        (["--parallel", "2"], "not_a_sweep", "--parallel"),
    ],
)
def test_a_bad_grid_is_refused_before_anything_is_made(tmp_path, monkeypatch, arguments, cause, place):
    monkeypatch.chdir(tmp_path)
    assert_refused(call("train", "rm", "--cpu-ranks", 1, *arguments, "--json", expect=[2]), cause, place)
    assert not any(tmp_path.iterdir())


@pytest.fixture
def planned(tmp_path):
    plan, queue = plan_sweep(grid("optimizer.lr=1e-3,3e-3", seeds="1,2"), ON_CPU, None)
    sweep = SweepFolder(tmp_path / "sweep")
    sweep.root.mkdir()
    plan.write(sweep.plan)
    return sweep, queue


def test_the_plan_gives_back_the_requests_and_takes_only_execution_settings(planned):
    sweep, queue = planned

    def resumed(*overrides, **options):
        return resume_sweep(sweep, list(overrides), LaunchOptions(**options), None, False, QuietReporter()).runs

    for first, again in zip(queue.runs, resumed(), strict=True):
        assert sorted(first.request.command) == sorted(again.request.command)
        assert first.request.model_copy(update={"command": []}) == again.request.model_copy(update={"command": []})
    request = resumed("checkpoint.keep=7", cpu_ranks=2)[-1].request
    assert (request.recipe.checkpoint.keep, request.recipe.compute.cpu_ranks, request.restarts) == (7, 2, 2)
    assert resumed("compute.cpu_ranks=3")[0].request.recipe.compute.cpu_ranks == 3
    assert_refused(
        call("resume", sweep.root, "train.epochs=9", "--json", expect=[2]), "changed_experiment", "train.epochs"
    )
    assert_refused(call("resume", sweep.root, "optimizer.lr=1", "--json", expect=[2]), "key_is_varied", "optimizer.lr")


def test_an_unfinished_sweep_is_listed_whole_and_is_no_ensemble(planned):
    sweep, _ = planned
    shutil.copytree(STORED / "run", sweep.root / "lr-1e-3" / "seed-1")
    (sweep.root / "lr-1e-3" / "seed-1" / "model").mkdir()
    assert [each["status"] for each in call_json("runs", sweep.root)] == ["stopped", *["planned"] * 3]
    done = call(
        "score",
        sweep.root / "lr-1e-3",
        "--data",
        STORED / "eval.jsonl",
        "--out",
        sweep.root / "s.jsonl",
        "--json",
        expect=[2],
    )
    assert_refused(done, "run_unfinished", "1 of the 2 runs", "scorewright resume")
    for seed in (2, 10):
        shutil.copytree(sweep.root / "lr-1e-3" / "seed-1", sweep.root / "lr-1e-3" / f"seed-{seed}")
    assert [name.rpartition("-")[2] for name in members_of(str(sweep.root / "lr-1e-3"))] == ["1", "2", "10"]
