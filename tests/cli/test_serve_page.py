"""The server's chat page in headless Chromium."""

import re

import pytest

from chromium import expect, launch, say, watched_page
from served_models import ENDLESS, serve


@pytest.fixture(scope="module")
def browser():
    with launch() as browser:
        yield browser


@pytest.fixture
def page(browser, request):
    with watched_page(browser, request.node.name) as page:
        yield page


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
