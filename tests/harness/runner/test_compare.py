import json
import shutil
import sys
from pathlib import Path

import pytest

import fusions
from harness.commands.compare import compare
from harness.config import Overrides
from harness.demo.models import build_int4_model
from harness.errors import InputError
from harness.records.timing import Comparison, SideResult, TestParameters
from harness.reporting.view.case import CaseView
from harness.runner import cases
from harness.statistics.verdict import judge
from tests.harness.chains import Repository, make_patched_runtime, write_chain_model


def format_case_table(name, *lines):
    return "\n".join([f"[[case]]\nname = '{name}'\nmodel = '{name}.onnx'", *lines, ""])


@pytest.fixture
def repository(tmp_path, monkeypatch):
    monkeypatch.delenv("GITHUB_BASE_REF", raising=False)
    repository = Repository(tmp_path / "dépôt 1")
    monkeypatch.chdir(repository.root)
    return repository


@pytest.fixture
def mock_timing(monkeypatch):
    """Replace timing by equal speeds, for tests of which models are compared."""

    def make_equal_comparison(base, head, feeds, threshold, timing_budget, head_feeds, gates):
        sides = (SideResult(s.label, "1", "", "", 1.0, [1], 1, 1, 1) for s in (base, head))
        return Comparison(
            *sides, TestParameters(threshold, 0.01 / timing_budget.comparison_count, 4), [0.0] * 4
        )

    monkeypatch.setattr(cases, "compare_sides", make_equal_comparison)


def get_verdicts(record):
    return {case.name: judge(case).verdict for case in record.cases}


def test_slower_branch_exits_1_and_leaves_checkout_unchanged(repository, fusebench, tmp_path):
    write_chain_model(Path("a.onnx"))
    repository.commit_files({"fusebench.toml": format_case_table("a", "passes = []")})
    repository.run_git("checkout", "-q", "-b", "feature")
    write_chain_model(Path("a.onnx"), layers=60)
    repository.commit_files()
    before = repository.read_files()
    process = fusebench("compare", "--json", "--report", tmp_path / "r.html", cwd=Path(), code=1)
    (case,) = json.loads(process.stdout)["cases"]
    assert (case["verdict"], case["kernels"][0]["name"]) == ("slower", "MatMul")
    assert case["interval"][0] < case["speedup"] < case["interval"][1] < 1
    assert repository.read_files() == before


def test_fail_on_inconclusive_exits_4(fusebench, tmp_path):
    models = [write_chain_model(tmp_path / f"{gain}.onnx", gain=gain) for gain in (1, 2)]
    options = ["--threshold", "0%", "--time-limit", "0.01", "--no-profile", "--no-check"]
    process = fusebench("compare", *models, *options, "--fail-on-inconclusive", code=4)
    assert "inconclusive" in process.stdout and "--time-limit" in process.stdout


def test_models_with_different_outputs_are_timed_only_without_check(tmp_path, mock_timing):
    a, b = write_chain_model(tmp_path / "a.onnx"), write_chain_model(tmp_path / "b.onnx", gain=2)
    (result,) = compare(a, b).cases
    assert (judge(result).verdict, result.comparison) == ("wrong-output", None)
    (result,) = compare(a, write_chain_model(b, rows=3), check=False).cases
    assert result.comparison.head.label == "b.onnx" and "different inputs" in result.notes[-1]


def test_runtime_that_changes_outputs_is_wrong_output(tmp_path):
    python = make_patched_runtime(tmp_path / "r", run="return [2 * y for y in real_run(*args)]")
    record = compare(write_chain_model(tmp_path / "a.onnx"), runtimes=[sys.executable, str(python)])
    assert get_verdicts(record) == {"a": "wrong-output"}


def test_suite_cases_get_independent_verdicts(repository, mock_timing, tmp_path):
    for name in ("kept", "crashes", "vanishes", "unbuilt", "ignored"):
        write_chain_model(Path(f"{name}.onnx"))
    shared = format_case_table("kept", "threshold = '5%'", "passes = []") + format_case_table(
        "ignored", "passes = []"
    )
    before = (
        shared
        + format_case_table("crashes")
        + format_case_table("vanishes")
        + format_case_table("unbuilt")
    )
    repository.commit_files({"fusebench.toml": before, ".gitignore": "ignored.onnx"})
    repository.run_git("add", write_chain_model(Path("new.onnx")))
    crashing = make_patched_runtime(tmp_path / "r", run="os.kill(os.getpid(), signal.SIGKILL)")
    Path("fusebench.toml").write_text(
        shared
        + format_case_table("crashes", f"onnxruntime = '{crashing}'")
        + format_case_table("unbuilt", "build = 'exit 1'")
        + format_case_table("new", "passes = []")
    )
    record = compare()
    assert get_verdicts(record) == {
        "kept": "same",
        "ignored": "unverified",
        "crashes": "failed",
        "unbuilt": "failed",
        "new": "inconclusive",
        "vanishes": "failed",
    }
    assert record.cases[0].comparison.design == TestParameters(0.05, 0.01 / 5, 200)
    assert "commit it" in record.cases[1].unverified


def test_refs_with_identical_files_are_unverified(repository, mock_timing):
    write_chain_model(Path("a.onnx"))
    repository.commit_files({"fusebench.toml": format_case_table("a", "passes = []")})
    repository.commit_files()
    for refs in ((), ("HEAD~1", "HEAD")):
        verdict = judge(compare(*refs).cases[0])
        assert verdict.verdict == "unverified" and "the same files" in verdict.advice


def test_file_against_itself_is_unverified_but_an_equal_copy_is_same(tmp_path, mock_timing):
    model = write_chain_model(tmp_path / "a.onnx")
    (tmp_path / "link.onnx").symlink_to(model)
    for head, expected in (
        (tmp_path / "link.onnx", "unverified"),
        (shutil.copy(model, tmp_path / "copy.onnx"), "same"),
    ):
        assert judge(compare(model, head, check=False).cases[0]).verdict == expected
    assert get_verdicts(compare(model, runtimes=[sys.executable] * 2, check=False)) == {
        "a": "unverified"
    }


def test_refs_that_cannot_provide_their_own_model_are_unverified(repository, mock_timing, tmp_path):
    write_chain_model(Path("download.onnx"))
    Path("linked.onnx").symlink_to(repository.root / "download.onnx")
    config = "passes = []\n" + format_case_table("linked") + format_case_table("uncommitted")
    config += format_case_table("copied", "build = 'cp download.onnx copied.onnx'")
    config += f"[[case]]\nname = 'outside'\nmodel = '{tmp_path}/outside.onnx'\n"
    config += f"build = 'cp source.onnx {tmp_path}/outside.onnx'"
    write_chain_model(Path("source.onnx"))
    repository.commit_files({"fusebench.toml": config, ".gitignore": "download.onnx"})
    write_chain_model(Path("uncommitted.onnx"))
    write_chain_model(Path("source.onnx"), layers=3)
    repository.commit_files()
    assert get_verdicts(compare("HEAD~1")) == dict.fromkeys(
        ("linked", "uncommitted", "copied", "outside"), "unverified"
    )


def test_moved_config_is_followed_and_changed_outputs_are_reported(repository, mock_timing):
    config = format_case_table("a", "passes = []", "build = 'cp source.onnx a.onnx'")
    repository.commit_files({"old/bench.toml": config, "pyproject.toml": "[project]"})
    write_chain_model(Path("old/source.onnx"))
    repository.commit_files()
    Path("old").rename("new")
    Path("new/bench.toml").rename("new/fusebench.toml")
    write_chain_model(Path("new/source.onnx"), gain=5)
    [result] = compare("HEAD", config="new/fusebench.toml").cases
    assert judge(result).verdict == "same"
    assert result.output_change.failed and result.output_change.max_error > 0.1


def test_budget_judges_quality_before_timing(tmp_path, mock_timing):
    base = write_chain_model(tmp_path / "a.onnx")
    for gain, expected in ((1.01, "same"), (-3, "wrong-output")):
        head = write_chain_model(tmp_path / "b.onnx", gain=gain)
        [result] = compare(base, head, overrides=Overrides(budget=0.05)).cases
        assert judge(result).verdict == expected and result.outputs.quality
    with pytest.raises(InputError, match="--no-check"):
        compare(base, head, overrides=Overrides(budget=0.05), check=False)


def test_branches_fuse_with_their_own_passes(repository, mock_timing):
    shutil.copytree(Path(fusions.__file__).parent, "fusions")
    fusions.save(build_int4_model(layers=2, width=32), "a.onnx")
    repository.commit_files(
        {"fusebench.toml": format_case_table("a", "passes = ['matmul-nbits-bias']")}
    )
    source = Path("fusions/passes/matmul_nbits_bias.py")
    text = (
        source.read_text() + "\nimport dataclasses\nNBITS_BIAS = dataclasses.replace(NBITS_BIAS, "
    )

    source.write_text(text + "match=lambda context: [])")
    (lost,) = CaseView(compare("HEAD").cases[0]).lost_fusions
    assert "matmul-nbits-bias" in lost

    drop_bias = (
        "lambda plan, context: context.edit.replace(plan.node.outputs[0], plan.node.inputs[0])"
    )
    source.write_text(text + f"rewrite={drop_bias})")
    (result,) = compare("HEAD").cases
    assert (judge(result).verdict, result.outputs.failed_pass) == (
        "wrong-output",
        "matmul-nbits-bias",
    )


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (["a.onnx"], {}, "Compare two models"),
        (["a.onnx", "main"], {}, "Compare two models"),
        (["a.onnx", "none.onnx"], {}, "does not exist"),
        (["mian"], {}, "Did you mean 'main'"),
        (["main"], {"shape": {"width": 3}}, "width"),
        (["main"], {"passes": ["atention"]}, "Did you mean 'attention'"),
        (["a.onnx", "a.onnx"], {"provider": "qnn"}, "QNNExecutionProvider"),
    ],
)
def test_bad_input_names_its_cause(repository, arguments, options, message):
    write_chain_model(Path("a.onnx"))
    repository.commit_files({"fusebench.toml": format_case_table("a")})
    with pytest.raises(InputError, match=message):
        compare(*arguments, overrides=Overrides(**options))


def test_noise_reports_a_smallest_detectable_change(fusebench, tmp_path):
    # The time limit fixes the projected pair count, which decides which margin is wider.
    options = ("--seconds", "0", "--time-limit", "0.1", "--json")
    process = fusebench("noise", write_chain_model(tmp_path / "a.onnx"), *options)
    (case,) = json.loads(process.stdout)["cases"]
    assert case["pairs"] == 4 and 0 < case["smallest_threshold"] < case["smallest_change"]
