"""The workflows that `init` writes, with their shell steps executed and real timings."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import yaml

from harness.commands.init import init
from harness.commands.starter_files import WORKFLOWS, find_install_source, render_workflow
from harness.config import load_config
from harness.errors import InputError
from tests.harness.tracking.repository import BuildRepository, run_git

NIGHTLY, PULL_REQUEST = WORKFLOWS


def run_job(checkout, workflow, job, **github):
    """Run a job's shell steps except Install. Return the first non-zero exit code and summary."""
    document = yaml.safe_load((checkout / ".github" / "workflows" / workflow).read_text())
    summary = checkout.parent / f"{checkout.name}-summary.md"
    summary.touch()
    environment = os.environ | document["env"] | github
    environment |= {
        "GITHUB_STEP_SUMMARY": str(summary),
        "FUSEBENCH_CACHE": str(checkout.parent / f"{checkout.name}-cache"),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    }
    exit_code = 0
    for step in document["jobs"][job]["steps"]:
        if "run" in step and step["name"] != "Install" and ("if" in step or not exit_code):
            process = subprocess.run(["bash", "-ec", step["run"]], cwd=checkout, env=environment)
            exit_code = exit_code or process.returncode
    return exit_code, summary.read_text()


@pytest.fixture
def project(tmp_path, monkeypatch):
    repository = BuildRepository(tmp_path / "work", threshold="25%", time_limit=1)
    monkeypatch.chdir(repository.root)
    init()
    run_git(tmp_path, "init", "-q", "--bare", "-b", "main", "remote.git")
    run_git(repository.root, "remote", "add", "origin", tmp_path / "remote.git")
    return repository


def create_runner_clone(project, name):
    run_git(project.root, "push", "-q", "origin", "--all")
    run_git(project.root.parent, "clone", "-q", "remote.git", name)
    return project.root.parent / name


def test_nightly_workflow_detects_regression_in_first_run(project):
    project.commit(4)
    assert run_job(create_runner_clone(project, "first"), NIGHTLY, "measure", SHARD="1/1")[0] == 0
    project.config.write_text(project.config.read_text().replace("limit = 1", "limit = 30"))
    slow = project.commit(24)
    assert run_job(create_runner_clone(project, "second"), NIGHTLY, "measure", SHARD="1/1")[0] == 0
    assert len(list(project.root.parent.glob("second/.fusebench/references/*"))) == 2
    exit_code, summary = run_job(
        collector := create_runner_clone(project, "collector"), NIGHTLY, "check"
    )
    assert (exit_code, slow[:8] in summary, "MatMul" in summary) == (1, True, True)
    assert slow[:8] in (collector / "reports" / "index.html").read_text()


def test_pull_request_workflow_writes_summary(project):
    project.commit(24)
    run_git(project.root, "checkout", "-qb", "feature")
    project.commit(4)
    runner = create_runner_clone(project, "runner")
    run_git(runner, "checkout", "-q", "--detach", "origin/feature")
    exit_code, summary = run_job(runner, PULL_REQUEST, "compare", GITHUB_BASE_REF="main")
    assert (exit_code, "net" in summary) == (0, True)


def test_init_lists_models_and_preserves_existing_files(tmp_path, fusebench):
    (tmp_path / "módels").mkdir()
    (tmp_path / "módels" / 'a "b".onnx').touch()
    assert "FUSEBENCH_SOURCE" in fusebench("init").stdout or find_install_source()
    assert [case.model for case in load_config(tmp_path / "fusebench.toml").cases] == [
        'módels/a "b".onnx'
    ]
    (tmp_path / "fusebench.toml").write_text("# mine")
    assert json.loads(fusebench("init", "--json").stdout)["written"] == []
    assert (tmp_path / "fusebench.toml").read_text() == "# mine"


@pytest.mark.parametrize(
    ("url", "source"),
    [
        (
            "https://me:secret@example.com/a/fusebench.git",
            "git+https://example.com/a/fusebench.git@1a",
        ),
        ("file:///home/me/fusebench", None),
    ],
)
def test_install_source_follows_distribution_origin(url, source, monkeypatch):
    origin = json.dumps({"url": url, "vcs_info": {"commit_id": "1a"}})
    monkeypatch.setattr(metadata.PathDistribution, "read_text", lambda *_: origin)
    assert find_install_source() == source


def test_workflows_install_without_repository_variables(project, monkeypatch):
    run_git(project.root, "remote", "set-url", "origin", "git@example.com:a/fusebench.git")
    commit = project.commit(4)
    origin = json.dumps({"url": project.root.as_uri(), "dir_info": {}})
    monkeypatch.setattr(metadata.PathDistribution, "read_text", lambda *_: origin)
    sources = {None: f"git+https://example.com/a/fusebench@{commit}", "tools/f.whl": "tools/f.whl"}
    for source, expected in sources.items():
        shutil.rmtree(".github")
        init(source=source)
        document = yaml.safe_load(Path(".github/workflows", PULL_REQUEST).read_text())
        assert document["env"]["FUSEBENCH_SOURCE"].endswith(f"|| '{expected}' }}}}")
    with pytest.raises(InputError, match="credentials"):
        init(source="git+https://me:secret@example.com/a/fusebench")


def test_check_job_restores_references_of_every_shard():
    jobs = yaml.safe_load(render_workflow(NIGHTLY, "fusebench.toml", ".", shard_count=3))["jobs"]
    prefixes = {
        name: [
            step["with"]["restore-keys"]
            for step in job["steps"]
            if "restore" in step.get("uses", "")
        ]
        for name, job in jobs.items()
    }
    [template] = prefixes["measure"]
    assert prefixes["check"] == [template.replace("${{ matrix.shard }}", n) for n in "123"]


def test_public_repository_caches_models_only_on_request():
    jobs = yaml.safe_load(render_workflow(NIGHTLY, "fusebench.toml", ".", shard_count=1))["jobs"]
    steps = [step for job in jobs.values() for step in job["steps"]]
    [save] = [step for step in steps if re.match("actions/cache(@|/save)", step.get("uses", ""))]
    guard = "&& (github.event.repository.private || vars.FUSEBENCH_PUBLIC_MODELS == 'true') }}"
    assert save["if"].endswith(guard)


def test_repository_workflows_match_templates():
    for name in WORKFLOWS:
        workflow_path = Path(__file__).parents[3] / ".github" / "workflows" / name
        assert workflow_path.read_text() == render_workflow(
            name, "configs/nightly.toml", ".", shard_count=2
        )


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not installed")
def test_actionlint_accepts_the_workflows(project):
    subprocess.run(["actionlint"], check=True)
