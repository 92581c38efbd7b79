"""The web page, in Chromium."""

import shutil

import pytest
from harness import END_OF_MESSAGE, PATIENCE_SECONDS, SEPARATOR, scripted_model
from playwright.sync_api import expect, sync_playwright
from servers import ANSWER, QUESTION, served

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not installed")


@pytest.fixture
def page():
    expect.set_options(timeout=PATIENCE_SECONDS * 200)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM) as browser:
        opened = browser.new_page()
        errors = []
        opened.on("pageerror", lambda error: errors.append(error))
        yield opened
        assert errors == []


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def test_a_chat_with_its_charts_and_nothing_from_outside(page):
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    with served("--api-key", "sesame") as server:
        page.goto(server.url)
        send(page, QUESTION)
        expect(page.locator(".error")).to_contain_text("API key")
        page.get_by_label("API key").fill("sesame")
        page.get_by_role("button", name="New chat").click()
        page.get_by_role("button", name="Send").click()
        expect(page.locator(".assistant .text")).to_have_text(ANSWER)
        expect(page.locator(".reasoning")).to_be_hidden()
        page.locator("summary").click()
        expect(page.locator(".reasoning")).to_contain_text("France")

        send(page, "What is 20 + 22?")
        expect(page.locator(".assistant").last).to_contain_text("The answer is 42.")
        expect(page.locator(".assistant").last).not_to_contain_text("; 0 of")
        expect(page.locator("polyline")).to_have_count(7)
        expect(page.locator("#state")).to_have_text("0 running, 0 waiting")
    assert all(url.startswith(server.url) for url in requested)


def test_a_long_prompt_shows_its_progress_and_can_be_stopped(page):
    with served("--pass-rows", 1, "--cache", 0) as server:
        page.goto(server.url)
        send(page, "q7 " * 2500)
        expect(page.locator(".assistant")).to_contain_text(" left")
        expect(page.locator("progress")).to_be_visible()
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".assistant")).to_contain_text("Stopped")
        expect(page.locator("#state")).to_have_text("0 running, 0 waiting")


def test_markup_stays_text(page, tmp_path):
    model = scripted_model(tmp_path / "model", [SEPARATOR, *b"<img>", END_OF_MESSAGE])
    with served(model=model) as server:
        page.goto(server.url)
        page.get_by_label("Reasoning").select_option("none")
        send(page, "<img>")
        expect(page.locator(".text")).to_have_text(["<img>", "<img>"])
        assert page.locator("img").count() == 0
