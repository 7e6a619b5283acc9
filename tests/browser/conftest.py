"""Opens reports in a headless Chromium. DRIFTSCOPE names the binary, by default the debug build."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

ROOT = Path(__file__).parents[2]
BINARY = os.environ.get("DRIFTSCOPE", ROOT / "target/debug/driftscope")


@pytest.fixture(scope="session")
def driftscope():
    """Runs a command in fixtures/, and gives what it prints."""

    def printed(line):
        done = subprocess.run([BINARY, *line.split()], cwd=ROOT / "fixtures", capture_output=True, text=True)
        assert done.returncode in (0, 1), done.stderr
        return done.stdout

    return printed


@pytest.fixture(scope="session")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def visit(browser, driftscope, tmp_path):
    """Opens a command's page, which must log no error and ask for nothing."""
    problems = []

    def opened(line, fragment="", **options):
        file, page = tmp_path / "report.html", browser.new_page(**options)
        driftscope(f"{line} --html {file}")
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("pageerror", problems.append)
        page.on("request", lambda request: request.url.startswith(file.as_uri()) or problems.append(request.url))
        page.goto(file.as_uri() + fragment)
        return page

    yield opened
    assert problems == []
