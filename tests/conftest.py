import os
import shutil

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import dictlearn
from support import PYTHIA, read_prose, tiny_model, tiny_tokenizer, write_rows

SLOW_FIXTURES = {"pythia_run", "pythia_job"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under `--dist loadgroup`, send the tests of a slow fixture to one worker, so that it is built once.

    They go first, so that the other worker is not idle while they finish.
    """
    items.sort(key=lambda item: SLOW_FIXTURES.isdisjoint(item.fixturenames))
    for item in items:
        for name in SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group(name))


@pytest.fixture(scope="session")
def tiny_directory(tmp_path_factory):
    """The directory of a randomly initialized three-block GPT-NeoX and its tokenizer."""
    directory = tmp_path_factory.mktemp("model")
    tiny_model().save_pretrained(directory)
    tiny_tokenizer().save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def tiny(tiny_directory):
    return dictlearn.LanguageModel.load(str(tiny_directory), device=torch.device("cpu"))


@pytest.fixture(scope="session")
def pythia():
    return dictlearn.LanguageModel.load(PYTHIA, device=torch.device("cpu"))


@pytest.fixture(scope="session")
def settings(tiny_directory, tmp_path_factory):
    """Config overrides for a run of 40 steps that refills the buffer several times."""
    return {
        "model.name": str(tiny_directory),
        "data.source": str(write_rows(tmp_path_factory.mktemp("text") / "rows.jsonl", read_prose())),
        "data.context": 64,
        "data.wrap_share": 0.5,
        "buffer.tokens": 1024,
        "buffer.reuse": 2,
        "dictionary.features": 50,
        "dictionary.target_l0": 12,
        "train.tokens": 5120,
        "train.batch_size": 128,
        "train.eval_tokens": 1000,
        "train.log_every": 1,
        "train.device": "cpu",
    }


@pytest.fixture(scope="session")
def tiny_run(settings, tmp_path_factory):
    """The directory of a finished run with dictionaries of 32 and 64 features."""
    run = tmp_path_factory.mktemp("runs") / "tiny"
    dictlearn.train(settings | {"dictionary.features": [32, 64], "train.tokens": 30_000}, run)
    return run


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not path and not os.environ.get("CI"):
        pytest.skip("needs Chromium or Chrome on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--enable-unsafe-swiftshader", "--disable-quic"])


@pytest.fixture
def open_page(browser):
    """A function that opens a local page offline. A script error, a dialog or a network request fails the test."""
    context, violations = browser.new_context(offline=True, viewport={"width": 1200, "height": 900}), []
    context.set_default_timeout(120_000)  # A 3D plot is drawn in software, beside the other test worker.

    def open_page(path, anchor=""):
        page = context.new_page()
        page.on("pageerror", violations.append)
        page.on("dialog", violations.append)
        page.on(
            "request", lambda request: request.url.startswith(("file:", "data:", "blob:")) or violations.append(request)
        )
        page.goto(path.as_uri() + anchor)
        return page

    yield open_page
    context.close()
    assert not violations
