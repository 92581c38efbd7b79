"""The web page, in Chromium."""

import json
import shutil

import pytest
from harness import END_OF_MESSAGE, PATIENCE_SECONDS, PICTURES, SEPARATOR, TINY, VISION, scripted_model
from playwright.sync_api import expect, sync_playwright
from servers import ANSWER, COMPLETIONS, LETTERS, QUESTION, served, user

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not installed")


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE_SECONDS * 200)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM) as launched:
        yield launched


@pytest.fixture
def page(browser, request):
    with browser.new_context(
        permissions=["clipboard-read", "clipboard-write"], **getattr(request, "param", {})
    ) as context:
        opened = context.new_page()
        opened.set_default_timeout(PATIENCE_SECONDS * 200)
        faults = []
        opened.on("pageerror", lambda error: faults.append(error))
        opened.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
        opened.on("request", lambda sent: "//127.0.0.1:" in sent.url or faults.append(sent.url))
        opened.on(
            "dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else faults.append(dialog.message)
        )
        yield opened
        assert faults == []


def press(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def expect_answers(page, *texts):
    expect(page.locator(".assistant .text")).to_have_text(texts)
    expect(page.locator("#send")).to_have_text("Send")


def only_conversation(server):
    [summary] = server.call("/conversations")["data"]
    return server.call(f"/conversations/{summary['id']}")


def test_a_chat_with_a_key_and_its_charts(page):
    with served("--api-key", "sesame") as server:
        page.goto(server.url)
        send(page, QUESTION)
        expect(page.locator(".error")).to_contain_text("API key")
        page.get_by_label("API key").fill("sesame")
        press(page, "Send")
        expect_answers(page, ANSWER)
        expect(page.locator(".reasoning")).to_be_hidden()
        page.locator(".assistant summary").click()
        expect(page.locator(".reasoning")).to_contain_text("France")

        page.reload()
        expect_answers(page, ANSWER)
        send(page, "What is 20 + 22?")
        expect_answers(page, ANSWER, "The answer is 42.")
        expect(page.locator(".assistant").last).not_to_contain_text("; 0 of")
        expect(page.locator("polyline")).to_have_count(7)
        expect(page.locator("#state")).to_have_text("0 running, 0 waiting")


def test_a_long_prompt_shows_its_progress_and_can_be_stopped(page):
    with served("--pass-rows", 1, "--cache", 0) as server:
        page.goto(server.url)
        send(page, "q7 " * 2500)
        expect(page.locator(".assistant")).to_contain_text(" left")
        expect(page.locator(".assistant progress")).to_be_visible()
        press(page, "Stop")
        expect(page.locator(".assistant")).to_contain_text("Stopped")
        expect(page.locator("#state")).to_have_text("0 running, 0 waiting")


def test_a_running_reply_is_rejoined_after_a_reload_and_after_a_kill(page, endless):
    answer = page.locator(".assistant .text")

    def expect_more():
        expect(answer).to_contain_text(answer.text_content().strip() + "é" * 5)

    with served("--draft", "off", model=endless) as server:
        page.goto(server.url)
        send(page, "Hi")
        expect_more()
        page.reload()
        expect_more()
        server.kill()
        expect(page.locator(".assistant")).to_contain_text("cannot be reached")
    with served("--draft", "off", model=endless, port=server.port) as server:
        server.wait_for_tokens(100)
        expect_more()
        press(page, "Stop")
        expect(page.locator(".assistant")).to_contain_text("Stopped")
        expect(answer).to_have_text(only_conversation(server)["messages"][1]["content"])


def test_conversations_are_kept_edited_regenerated_and_deleted(page):
    with served() as server:
        page.goto(server.url)
        page.get_by_text("System prompt and sampling").click()
        page.get_by_label("System prompt").fill("Be brief.")
        page.get_by_label("Reasoning").select_option("none")
        send(page, "Who wrote Hamlet?")
        expect_answers(page, "The author of Hamlet is William Shakespeare.")
        press(page, "Edit")
        page.get_by_label("Edited text").fill(QUESTION)
        press(page, "Ask again")
        expect_answers(page, ANSWER)
        tokens = server.metric("generated_tokens_total")
        # The new answer looks like the old one.
        old_answer = page.locator(".assistant").element_handle()
        press(page, "Regenerate")
        old_answer.wait_for_element_state("hidden")
        expect_answers(page, ANSWER)
        expect(page.locator(".assistant")).to_contain_text("prompt tokens reused")
        server.wait_until_idle()
        send(page, "What is 20 + 22?")
        expect(page.get_by_role("button", name="Regenerate")).to_have_count(2)
        stored = only_conversation(server)
        assert (stored["system"], stored["effort"], stored["messages"][1]["reasoning"]) == ("Be brief.", "none", "")
        assert stored["revision"] == 8 and server.metric("generated_tokens_total") > tokens

    with served() as server:
        page.goto(server.url)
        page.get_by_role("link", name=QUESTION).click()
        expect(page.get_by_label("System prompt")).to_have_value("Be brief.")
        # An earlier turn goes on in a copy.
        page.get_by_role("button", name="Regenerate").first.click()
        expect_answers(page, ANSWER)
        expect(page.get_by_role("link", name=QUESTION)).to_have_count(2)
        page.get_by_role("button", name="Delete").first.click()
        expect(page.locator(".turn")).to_have_count(0)
        assert only_conversation(server) == stored


def test_text_files_reach_the_model_and_others_are_refused(page, brief):
    def attach(name, content):
        page.locator("#files").set_input_files({"name": name, "mimeType": "text/plain", "buffer": content})

    with served(model=brief) as server:
        page.goto(server.url)
        attach("work.zip", b"PK\x89\0")
        expect(page.locator("#problem")).to_contain_text("work.zip is not text")
        attach("<b>.txt", "één\r\ntwee".encode("utf-16"))
        expect(page.locator("#attached")).to_contain_text("<b>.txt")
        page.get_by_label("Reasoning").select_option("none")
        send(page, "Read it")
        expect_answers(page, "ok")
        assert only_conversation(server)["messages"][0]["attachments"] == [{"name": "<b>.txt", "text": "één\ntwee"}]
        same = server.chat('<file name="<b>.txt">\néén\ntwee\n</file>\n\nRead it', reasoning_effort="none")["usage"]
        assert same["prompt_tokens_details"]["cached_tokens"] == same["prompt_tokens"]


GIVE_FILE = """([kind, name, bytes]) => {
  const data = new DataTransfer();
  data.items.add(new File([new Uint8Array(bytes)], name, { type: "image/png" }));
  const Kind = kind === "paste" ? ClipboardEvent : DragEvent;
  dispatchEvent(new Kind(kind, { clipboardData: data, dataTransfer: data }));
}"""


def test_pasted_and_dropped_pictures_reach_the_model_and_are_kept(page):
    with served("--max-tokens", 2, model=VISION) as server:
        page.goto(server.url)
        for count, (kind, name) in enumerate([("paste", "rgb.png"), ("drop", "photo.jpg")], 1):
            page.evaluate(GIVE_FILE, [kind, name, list((PICTURES / name).read_bytes())])
            expect(page.locator("#attached img")).to_have_count(count)
        page.get_by_label("Reasoning").select_option("none")
        send(page, "What?")
        expect(page.locator(".assistant")).to_contain_text("prompt tokens reused")
        page.reload()
        expect(page.locator("#turns img").first).to_have_js_property("naturalWidth", 45)
        images = only_conversation(server)["messages"][0]["images"]
        parts = [{"type": "image_url", "image_url": image} for image in images] + [{"type": "text", "text": "What?"}]
        same = server.chat(user(parts), reasoning_effort="none")["usage"]
        assert len(images) == 2 and same["prompt_tokens_details"]["cached_tokens"] == same["prompt_tokens"]


MARKDOWN = (
    """# Title
**bold**, vector<int> and [good](https://example.com/a?b=1&c) <script>alert(1)</script> <img src=x onerror=alert(2)>

[one](javascript:alert(3)) [two]( JaVaScRiPt:alert(4)) [three](data:text/html,x) [four](/health) ![five](https://example.com/i)
<javascript:alert(5)> [six](java&#115;cript:alert(6))

| a | b |
|---|--:|
| 1 | 2 |

```c++" onmouseover="alert(7)
if (a < b && c) return "</code>";
"""
    + "x" * 300
    + "\n```\n"
)


def show_markdown(page, server):
    messages = [user("<img src=x onerror=alert(8)>"), {"role": "assistant", "content": MARKDOWN, "reasoning": "<i>"}]
    page.goto(f"{server.url}/#{server.call('/conversations', {'messages': messages})['id']}")
    expect(page.locator(".text h1")).to_have_text("Title")


def test_markdown_is_shown_and_nothing_in_it_runs_or_loads(page):
    with served() as server:
        show_markdown(page, server)
        expect(page.locator(".text strong")).to_have_text("bold")
        expect(page.locator(".text td")).to_have_text(["1", "2"])
        expect(page.locator(".assistant .text")).to_contain_text("vector<int> and good <script>alert(1)</script>")
        expect(page.locator(".assistant .text")).to_contain_text("one two three four five")
        assert [link.get_attribute("href") for link in page.locator("#turns a").all()] == [
            "https://example.com/a?b=1&c"
        ]
        assert page.locator("img, main script, main i, nav img, [onmouseover]").count() == 0
        page.locator(".code").get_by_role("button", name="Copy").click()
        assert (
            page.evaluate("navigator.clipboard.readText()") == 'if (a < b && c) return "</code>";\n' + "x" * 300 + "\n"
        )
        with server.open("/") as response:
            assert "unsafe" not in response.headers["Content-Security-Policy"]


def test_markup_that_the_model_streams_stays_text(page, tmp_path):
    model = scripted_model(tmp_path / "model", [SEPARATOR, *b"<img>", END_OF_MESSAGE])
    with served(model=model) as server:
        page.goto(server.url)
        page.get_by_label("Reasoning").select_option("none")
        send(page, "<img>")
        expect(page.locator(".text")).to_have_text(["<img>", "<img>"])
        assert page.locator("img").count() == 0


def test_a_batch_shows_its_time_and_can_be_cancelled_and_downloaded(page):
    bodies = [LETTERS | {"prompt": "a", "max_tokens": 8000 if at else 1} for at in range(20)]
    lines = "\n".join(json.dumps({"custom_id": str(at), "body": body}) for at, body in enumerate(bodies))
    with served("--parallel", 2, model=TINY) as server:
        file = server.client().files.create(file=lines.encode(), purpose="batch")
        server.call("/v1/batches", {"input_file_id": file.id, "endpoint": COMPLETIONS})
        page.goto(server.url)
        expect(page.locator(".batch")).to_contain_text("1 of 20 done, about")
        press(page, "Cancel")
        with page.expect_download() as download:
            press(page, "Results")
        assert json.loads(download.value.path().read_text())["custom_id"] == "0"


@pytest.mark.parametrize(
    "page", [{"viewport": {"width": 360, "height": 640}, "is_mobile": True, "has_touch": True}], indirect=True
)
def test_it_fits_a_phone(page):
    with served() as server:
        show_markdown(page, server)
        for element in (page.get_by_label("Message"), page.locator("#send"), page.locator("#attach")):
            expect(element).to_be_in_viewport(ratio=1)
        assert page.evaluate("[document.documentElement.scrollWidth, turns.scrollWidth - turns.clientWidth]") == [
            360,
            0,
        ]
        press(page, "Status")
        expect(page.locator("#state")).to_be_in_viewport()
        press(page, "Chats")
        press(page, "New chat")
        page.get_by_label("Message").fill(QUESTION)
        page.locator("#send").tap()
        expect_answers(page, ANSWER)


def test_a_fault_is_shown(page, model):
    with served("--cache", 0, model=model) as server:
        page.goto(server.url)
        for shard in model.glob("*.safetensors"):
            shard.write_bytes(b"")
        send(page, "a")
        expect(page.locator("#state")).to_contain_text("All work is held: ")
