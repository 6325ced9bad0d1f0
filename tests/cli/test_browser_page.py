"""The page that runs a model in its own tab, as a user meets it."""

import re

import pytest

from browser_site import WEBGPU_FLAGS, serve_site
from chromium import expect, launch, say, watched_page
from served_models import ENDLESS
from tiny_models import SCRIPT


@pytest.fixture
def page(request):
    with launch(*WEBGPU_FLAGS) as browser, serve_site() as site, watched_page(browser, request.node.name) as page:
        fetched = []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(site.url)
        yield page
        assert all(url.startswith(site.url) for url in fetched)


def open_model(page, path):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Open model").click()
    chooser.value.set_files(path)


def test_the_cpu_is_announced_and_html_stays_text(page, agent_model):
    expect(page.get_by_role("button", name="Send")).to_be_disabled()
    open_model(page, agent_model)
    expect(page.locator("#model")).to_contain_text("agent.gguf on the CPU")
    expect(page.get_by_role("status")).to_contain_text("runs on the CPU")

    say(page, "!M <b>mine</b>")
    expect(page.locator(".note").last).to_contain_text("cached")
    answer = page.locator("article").last.locator("> .assistant")
    expect(answer.locator("h2")).to_have_text("Boats")
    assert "<script>document.title='owned'</script>" in answer.inner_text()
    assert page.locator("main").locator("img, script, b").count() == 0
    assert page.locator("details em").text_content() == "thought"
    assert page.title() == "Skiff"


def test_a_change_of_settings_loads_again_and_an_answer_can_be_stopped(page, agent_model):
    open_model(page, agent_model)
    expect(page.locator("#context")).to_contain_text("4,096")
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("Device").select_option("webgpu")
    page.get_by_label("Context").fill("100000")
    page.get_by_role("button", name="Done").click()
    expect(page.locator("#model")).to_contain_text("agent.gguf on WebGPU")
    expect(page.locator("#context")).to_contain_text("100,000")
    expect(page.locator("#notice")).to_be_hidden()

    say(page, ENDLESS)
    expect(page.locator("article").last).to_contain_text("zzz")
    expect(page.locator("#speed")).to_have_text(re.compile(r"tokens · (?!0\.0)[\d.]+ tokens/s"))
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".note").last).to_have_text("Stopped")
    page.get_by_role("button", name="New chat").click()
    say(page, "Hello")
    expect(page.locator("article")).to_contain_text(["Hello", SCRIPT])


def test_a_bad_file_is_explained_and_another_can_be_dropped(page, tmp_path, scripted):
    (path := tmp_path / "saved.gguf").write_text("<!doctype html>")
    open_model(page, path)
    expect(page.get_by_role("alert")).to_contain_text("saved.gguf: this is a web page")
    expect(page.get_by_role("button", name="Send")).to_be_disabled()

    drop = {"x": 400, "y": 400, "data": {"items": [], "files": [str(scripted)], "dragOperationsMask": 1}}
    devtools = page.context.new_cdp_session(page)
    for kind in ("dragEnter", "dragOver", "drop"):
        devtools.send("Input.dispatchDragEvent", {"type": kind, **drop})
    expect(page.locator("#model")).to_contain_text("scripted.gguf on")
    expect(page.locator("#error")).to_be_hidden()
    say(page, "Hello")
    expect(page.locator("article")).to_contain_text(["Hello", SCRIPT])
