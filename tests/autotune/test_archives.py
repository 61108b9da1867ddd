"""Trial files that are packed into archives read as the loose ones do."""

import io
import shutil
import tarfile
from pathlib import Path

import pytest

from autotune.learning.ship import pack
from autotune.records import trial_files
from autotune.records.folder import Records
from autotune.records.history import histories
from compiler.heuristics.problem import HOST
from tests.autotune.made_up import SIZES, negate, record
from tests.tensors import problem_for, randn

FOLDER = Path("results/host")


@pytest.fixture
def loose(autotune):
    """A copy of the records in `FOLDER`, from before they were packed."""
    record(FOLDER.parent)
    shutil.copytree(FOLDER, "loose/host")
    pack(FOLDER)
    return Path("loose/host")


def test_packing_leaves_one_small_file_with_the_same_trials(loose):
    (archive,) = (FOLDER / "trials").iterdir()
    assert archive.name == "pointwise.tar.xz"
    assert archive.stat().st_size < sum(each.stat().st_size for each in loose.rglob("*.csv")) / 5
    assert list(histories(FOLDER)) == list(histories(loose))
    problem = problem_for(negate, randn(SIZES[0]), target=HOST)
    trials = Records(FOLDER.parent, HOST).trials(problem)
    assert len(trials) == 5
    assert trials == Records(loose.parent, HOST).trials(problem)


def test_packing_again_changes_nothing_but_for_new_trials(loose):
    before = (FOLDER / "trials/pointwise.tar.xz").read_bytes()
    pack(FOLDER)
    assert (FOLDER / "trials/pointwise.tar.xz").read_bytes() == before
    record(FOLDER.parent, sizes=[77])
    pack(FOLDER)
    assert len(list(histories(FOLDER))) == len(SIZES) + 1


def test_the_commands_read_archives(autotune, loose):
    assert autotune("merge", "loose", "--json")[1] == {"trials": 0}
    assert autotune("merge", "results", "--results", "other", "--json")[1] == {"trials": 120}
    assert autotune("learn", "--json")[1] == autotune("learn", "--results", "loose", "--json")[1]
    assert autotune("report")[0] == 0
    assert "120 trials" in Path("results/report.html").read_text()


def test_a_name_in_an_archive_is_never_a_path(autotune, loose):
    content = next(loose.rglob("*.csv")).read_bytes()
    with tarfile.open(FOLDER / "trials/pointwise.tar.xz", "w:xz") as archive:
        member = tarfile.TarInfo("../../../outside.run.csv")
        member.size = len(content)
        archive.addfile(member, io.BytesIO(content))
    autotune("merge", "results", "--results", "other")
    assert list(Path().rglob("outside*")) == [Path("other/host/trials/outside.run.csv")]


def test_a_damaged_or_huge_archive_is_refused_by_name(autotune, loose, monkeypatch):
    archive = FOLDER / "trials/pointwise.tar.xz"
    with monkeypatch.context() as patch:
        patch.setattr(trial_files, "MOST_UNPACKED_BYTES", 4096)
        assert autotune("learn")[::2] == (
            2,
            f"autotune: {archive} holds over 1 GiB: divide it into several archives\n",
        )
    archive.write_bytes(archive.read_bytes()[:900])
    status, _, messages = autotune("learn")
    assert (status, f"{archive} is damaged" in messages) == (2, True)
