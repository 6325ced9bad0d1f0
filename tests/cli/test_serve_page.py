"""The chat page in headless Chromium. With SKIFF_SCREENSHOTS=FOLDER, pictures of it are left there."""

import os
import re
import shutil
from pathlib import Path

import pytest

from served_models import ENDLESS, serve
from serving import PATIENCE

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
if not CHROMIUM:
    pytest.skip("Chromium is not installed", allow_module_level=True)
playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=1000 * PATIENCE)


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, timeout=1000 * PATIENCE)


@pytest.fixture
def page(browser, request):
    with browser.new_page(viewport={"width": 900, "height": 860}) as page:
        faults = []
        page.on("pageerror", lambda error: faults.append(error))
        page.set_default_timeout(1000 * PATIENCE)
        yield page
        if folder := os.environ.get("SKIFF_SCREENSHOTS"):
            page.screenshot(path=Path(folder) / f"{request.node.name}.png")
        assert faults == []


def say(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


@pytest.mark.unsanitized
def test_markdown_is_shown_and_html_stays_text(page, agent_server):
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(agent_server.url)
    say(page, "!M <b>mine</b>")
    expect(page.locator(".note").last).to_contain_text("cached")

    answer = page.locator("article").last.locator("> .assistant")
    shown = {"h2": ["Boats"], "strong": ["skiff"], "em": ["small"], "ol ul code": ["oars"], "td": ["Skiff", "2"]}
    shown |= {"pre": ["<b>code</b>"], "a": ["this", "picture"]}
    assert {tag: answer.locator(tag).all_inner_texts() for tag in shown} == shown
    assert "<script>document.title='owned'</script> [bad](javascript:alert(1))" in answer.inner_text()
    assert page.locator("main").locator("img, script, b").count() == 0
    assert page.locator("details em").text_content() == "thought"
    assert page.title() == "Skiff"
    assert all(url.startswith(agent_server.url) for url in fetched)

    page.reload()
    expect(answer.locator("h2")).to_have_text("Boats")


@pytest.mark.unsanitized
def test_a_key_live_figures_and_stopping(page, agent_model):
    with serve("-m", agent_model, "-c", 1 << 19, "--api-key", "secret") as server:
        page.goto(server.url)
        page.get_by_label("API key").fill("secret")
        page.get_by_role("button", name="Done").click()
        expect(page.locator("#model")).to_contain_text("agent.gguf")

        say(page, ENDLESS)
        expect(page.locator("article").last).to_contain_text("zzz")
        expect(page.locator("#speed")).to_have_text(re.compile(r"tokens · [1-9][\d.]* tokens/s"))
        expect(page.locator("#cache-text")).to_have_text(re.compile(r"^[1-9][\d,]* of 524,288 tokens"))
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".note").last).to_have_text("Stopped")
        expect(page.locator("#cache-text")).to_have_text(re.compile("^0 of"))

        page.get_by_role("button", name="New chat").click()
        say(page, "Hello")
        expect(page.locator("article")).to_contain_text(["Hello", "Hi, é!"])
