import tarfile
import zipfile

import pytest

from tests.package.conftest import CHECKOUT, LITTER

PACKAGES = ("transcript", "engines", "transcript_admin")


@pytest.fixture
def wheel(dist):
    [path] = dist.glob("*.whl")
    with zipfile.ZipFile(path) as archive:
        return set(archive.namelist())


def files_under(folder):
    paths = (path for path in (CHECKOUT / folder).rglob("*") if path.is_file())
    return {str(path.relative_to(CHECKOUT)) for path in paths if path.suffix != ".pyc"}


def test_the_wheel_holds_the_packages_and_the_migrations_and_nothing_else(wheel):
    expected = set().union(*map(files_under, PACKAGES))
    expected |= {f"transcript/{name}" for name in files_under("migrations")}

    assert {name for name in wheel if ".dist-info/" not in name} == expected


def test_the_wheel_holds_the_files_that_no_import_would_miss(wheel):
    assert wheel >= {
        *(f"{package}/py.typed" for package in PACKAGES),
        "transcript/migrations/versions/0001_initial.py",
        "transcript/messages/data/o200k_base.tiktoken.gz",
        "transcript/messages/data/LICENSE",
        "transcript_admin/web/static/inspector.css",
        "transcript_admin/web/static/inspector.js",
        "transcript_admin/web/templates/base.html",
        "engines/adapters/openclaw/plugin/index.js",
    }
    licences = {name.partition(".dist-info/licenses/")[2] for name in wheel} - {""}
    assert licences == {"LICENSE", "transcript/messages/data/LICENSE"}


def test_the_sdist_holds_the_source_and_the_manual_and_no_litter(dist):
    [path] = dist.glob("*.tar.gz")
    with tarfile.open(path) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}

    assert names & set(LITTER) == set()
    assert {name.partition("/")[0] for name in names} == {
        *PACKAGES,
        *("migrations", "docs", "examples"),
        *(page.name for page in CHECKOUT.glob("*.md")),
        *("pyproject.toml", "PKG-INFO", "LICENSE", ".gitignore"),
    }
