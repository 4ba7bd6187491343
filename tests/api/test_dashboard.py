"""The dashboard in headless Chromium, and the routes that it reads."""

import json
import re
import shutil

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from harness import SCRIPTED, Stack, content, inferq, line, until
from pictures import data_url, saved, square
from scripted import chat, script
from services import nginx
from subjects.diffusion import save_checkpoint

ADMIN_KEY = "the-operators-own-key"
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
OFFLINE = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--no-first-run", *OFFLINE])


@pytest.fixture
def page(browser):
    """Its clock can be moved on. A script error, or anything that the security policy blocks, fails the test."""
    page, problems = browser.new_page(), []
    page.clock.install()
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: "Security Policy" in message.text and problems.append(message.text))
    yield page
    page.context.close()
    assert problems == []


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    """Has an admin's key and a user's, an image model, and a model that never finishes loading."""
    folder = tmp_path_factory.mktemp("dashboard")
    tiny = {"source": save_checkpoint(folder / "tiny.safetensors"), "engine": "stable-diffusion", "threads": 1}
    slow = {"source": folder / "never", "engine": "scripted:load", "idle_unload_s": 600}
    stack = Stack(folder, {**SCRIPTED, "tiny": tiny, "slow": slow}, api_key=ADMIN_KEY, max_unfinished_jobs=2)
    try:
        stack.start(wait_for="/health")
        stack.user_key = inferq("keys", "create", "user", cwd=folder).stdout.strip()
        until(lambda: stack.answers("/ready"))
        yield stack
    finally:
        stack.stop()


@pytest.fixture
def prefixed_url(keyed, tmp_path):
    with nginx(tmp_path, f"location /inferq/ {{ proxy_pass {keyed.url}/; }}") as url:
        yield f"{url}/inferq/"


def visit(page, url):
    page.goto(url)
    expect(page.locator("#connection")).to_have_text("live")


def sign_in(page, url, key):
    page.goto(url)
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def set_hidden(page, hidden):
    """Headless Chromium never hides a tab. Showing it makes the dashboard refresh at once."""
    page.evaluate(
        """value => {
            Object.defineProperty(document, "hidden", { value, configurable: true });
            document.dispatchEvent(new Event("visibilitychange"));
        }""",
        hidden,
    )


def refresh(page):
    set_hidden(page, False)


def row(page, key):
    return page.locator(f'li[data-key="{key}"]')


def button(within, name):
    return within.get_by_role("button", name=re.compile(f"^{name}"))


def test_a_brief_list_has_the_start_of_each_prompt_and_no_result(stack):
    parts = [{"type": "text", "text": "é" * 300}]
    requests = [
        ("chat", {"messages": [{"role": "user", "content": parts}, {"role": "assistant", "content": None}]}),
        ("chat", {"messages": [{"role": "system", "content": "Alone"}]}),
        ("completion", {"prompt": ["one", "two"]}),
        ("completion", {"prompt": [[1, 2]]}),
    ]
    ids = [stack.run(request, kind=kind)["id"] for kind, request in requests]
    listed = stack.jobs(brief=True, limit=4)[::-1]
    assert [job["preview"] for job in listed] == ["é" * 200, "", "one two", ""]
    assert not any("result" in job for job in listed)
    assert [stack.http.get(f"/v1/jobs/{id}/request").json() for id in ids] == [request for _, request in requests]


def test_a_retry_is_a_new_job_like_the_old_one_which_must_have_ended(stack, gate):
    options = {"priority": 2, "timeout_s": 99, "metadata": {"a": 1}}
    job_id = stack.submit(chat({"wait": gate}, "again"), **options)
    assert stack.http.post(f"/v1/jobs/{job_id}/retry").status_code == 409
    stack.http.post(f"/v1/jobs/{job_id}/cancel")
    gate.touch()
    first, second = (stack.http.post(f"/v1/jobs/{job_id}/retry", headers={"Idempotency-Key": job_id}) for _ in "12")
    job = stack.ended(first.json()["id"])
    assert (first.status_code, second.json()["id"], content(job)) == (202, job["id"], "again")
    assert ({name: job[name] for name in options}, stack.job(job_id)["status"]) == (options, "cancelled")


def test_a_batch_line_is_retried_as_a_single_job_unless_it_was_refused(stack):
    refused, good = stack.jobs(batch_id=stack.run_batch([line(1, chat()), line(2, {})]).id, brief=True)
    job = stack.http.post(f"/v1/jobs/{good['id']}/retry").json()
    assert (job["batch_id"], job["priority"], stack.ended(job["id"])["status"]) == (None, 5, "succeeded")
    assert (refused["preview"], stack.http.post(f"/v1/jobs/{refused['id']}/retry").status_code) == ("", 404)


def test_a_key_is_told_only_of_its_own_queues_and_its_retries_count_against_its_limit(keyed, gate):
    def summary(**headers):
        return keyed.http.get("/v1/summary", headers=headers).json()

    before = summary()["totals"]
    ended = keyed.run(chat("abc"))
    assert summary()["totals"]["output_tokens"] - before["output_tokens"] == 4
    held = [keyed.submit(chat({"wait": gate})) for _ in range(2)]
    until(lambda: summary()["queues"] == {"scripted": {"queued": 0, "running": 2, "oldest_queued_s": None}})
    users = summary(Authorization=f"Bearer {keyed.user_key}")
    assert (users["admin"], users["queues"], users["totals"]) == (False, {}, None)
    assert keyed.http.post(f"/v1/jobs/{ended['id']}/retry").status_code == 429
    gate.touch()
    assert {keyed.ended(job_id)["status"] for job_id in held} == {"succeeded"}
    until(lambda: keyed.http.post(f"/v1/jobs/{ended['id']}/retry").is_success)


def test_the_page_needs_no_key_and_may_load_nothing_from_elsewhere(keyed):
    page = httpx.get(keyed.url, trust_env=False)
    sources = {word for rule in page.headers["content-security-policy"].split(";") for word in rule.split()[1:]}
    assert (page.status_code, sources) == (200, {"'none'", "'self'", "'script'", "blob:", "data:"})
    assert httpx.get(f"{keyed.url}/dashboard/other.js", trust_env=False).status_code == 401


def test_the_playground_streams_markup_as_text_by_keyboard_and_continues_a_chat(stack, page, gate):
    visit(page, stack.url)
    page.get_by_label("Prompt", exact=True).fill(script(MARKUP, {"wait": gate}, " end"))
    page.keyboard.press("Control+Enter")
    answer = page.locator("#playground .answer p")
    expect(answer).to_have_text(MARKUP)
    answer.evaluate("p => getSelection().setBaseAndExtent(p.firstChild, 1, p.firstChild, 4)")
    gate.touch()
    expect(answer).to_have_text(f"{MARKUP} end")
    expect(page.locator("#jobs a").first).to_contain_text(MARKUP)
    assert (page.evaluate("String(getSelection())"), page.locator("main img, main b").count()) == ("img", 0)
    page.get_by_label("Continue this chat").check()
    page.get_by_label("Prompt", exact=True).fill("And then?")
    button(page, "Run").click()
    expect(page.locator("#playground h3")).to_have_text(["user", "assistant", "user", "answer"])


def test_a_job_is_opened_cancelled_and_retried_by_keyboard_on_a_phone(stack, page, gate):
    job_id = stack.submit(chat("x" * 200, {"wait": gate}))
    page.set_viewport_size({"width": 340, "height": 700})
    visit(page, stack.url)
    row(page, job_id).get_by_role("link").press("Enter")
    drawer = page.get_by_role("dialog")
    expect(drawer.locator(".answer p")).to_have_text("x" * 200)
    for element in (drawer, page.locator("html")):
        assert element.evaluate("element => element.scrollWidth") == 340
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(drawer.get_by_role("status")).to_have_text("cancelled")
    gate.touch()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(drawer.get_by_role("status")).to_have_text("succeeded")
    expect(drawer.locator("code")).to_have_text(stack.jobs(limit=1)[0]["id"])
    page.keyboard.press("Escape")
    expect(row(page, job_id).get_by_role("link")).to_be_focused()


def test_a_broken_stream_resumes_and_repeats_nothing(stack, page):
    job_id = stack.run(chat("abcdef"))["id"]

    def cut_short(route):
        route.fulfill(body="\n\n".join(route.fetch().text().split("\n\n")[:5]) + "\n\nevent: del")

    page.route("**/events", cut_short, times=1)
    page.goto(f"{stack.url}/#{job_id}")
    expect(page.locator("dialog .answer p")).to_have_text("abcdef")


def test_a_refresh_keeps_focus_and_selection_even_in_a_row_that_has_left_the_page(stack, page):
    job_id = stack.run(chat("keep me"))["id"]
    visit(page, stack.url)
    link = row(page, job_id).get_by_role("link")
    link.focus()
    link.select_text()
    newest = [stack.submit(chat()) for _ in range(15)][-1]
    stack.ended(newest)
    refresh(page)
    expect(row(page, newest)).to_contain_text("succeeded")
    expect(link).to_be_focused()
    assert page.evaluate("String(getSelection())").strip() == script("keep me")
    expect(page.locator(".rate strong")).to_have_text(re.compile("[1-9]"))
    button(page.locator("#jobs"), "Older").click()
    expect(page.locator("#jobs li").first).to_have_attribute("data-key", job_id)


def test_a_hidden_tab_asks_for_nothing(stack, page):
    visit(page, stack.url)
    set_hidden(page, True)
    page.evaluate(
        """() => {
            const send = fetch;
            window.asked = [];
            window.fetch = (path, options) => (asked.push(path), send(path, options));
        }"""
    )
    page.clock.run_for(20_000)
    assert "v1/summary" not in page.evaluate("asked")
    with page.expect_request("**/v1/summary"):
        set_hidden(page, False)


def test_a_batch_shows_its_progress_and_is_downloaded_and_cancelled(stack, page, gate):
    batch_id = stack.start_batch([line("quick", chat("done")), line("held", chat({"wait": gate}))])
    until(lambda: stack.batch(batch_id).request_counts.completed)
    visit(page, stack.url)
    batch = row(page, batch_id)
    expect(batch).to_contain_text("1 of 2 lines")
    with page.expect_download() as download:
        button(batch, "Download").click()
    assert json.loads(download.value.path().read_text())["custom_id"] == "quick"
    button(batch, "Jobs").click()
    expect(page.locator("#jobs .badge")).to_have_text(["running", "succeeded"])
    page.on("dialog", lambda question: question.accept())
    button(batch, "Cancel").click()
    expect(page.locator("#jobs .badge")).to_have_text(["cancelled", "succeeded"])


def test_a_user_signs_in_under_a_prefix_and_draws_a_picture_with_the_key_in_no_url(keyed, page, prefixed_url):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    sign_in(page, prefixed_url, "wrong")
    expect(page.get_by_text("That key was not accepted.")).to_be_visible()
    sign_in(page, prefixed_url, keyed.user_key)
    expect(page.get_by_text("No jobs to show.")).to_be_visible()
    assert (page.locator("#throughput").is_visible(), page.locator("#models button").count()) == (False, 0)
    page.get_by_label("Image", exact=True).check()
    page.get_by_label("Prompt", exact=True).fill("a fox")
    page.get_by_text("Options").click()
    page.get_by_label("Size").fill("32x16")
    page.get_by_label("Steps").fill("1")
    button(page, "Run").click()
    expect(page.locator("#playground .answer img")).to_have_js_property("naturalWidth", 32)
    assert [url for url in urls if keyed.user_key in url or not url.startswith((prefixed_url, "blob:"))] == []
    button(page, "Sign out").click()
    expect(page.get_by_label("API key")).to_be_focused()


def test_an_admin_sends_a_picture_reads_a_refusal_and_unloads_and_loads_a_model(keyed, page):
    sign_in(page, keyed.url, ADMIN_KEY)
    picture = saved(square("red", 24))
    page.get_by_label("Vision").check()
    page.get_by_label("Picture", exact=True).set_input_files({"name": "a", "mimeType": "image/png", "buffer": picture})
    page.get_by_label("Prompt", exact=True).fill("What is this?")
    button(page, "Run").click()
    expect(page.locator("#playground img")).to_have_attribute("src", data_url(picture))
    job = keyed.jobs(limit=1, brief=True)[0]
    assert (job["kind"], job["model"], job["preview"]) == ("vision", "slow", "What is this?")
    button(page, "Cancel").click()
    expect(button(page, "Retry")).to_be_visible()
    keyed.http.delete(f"/v1/jobs/{job['id']}")
    button(page, "Retry").click()
    expect(page.locator("#notice")).to_contain_text("There is no job")
    model = row(page, "tiny")
    expect(model.locator(".worker")).to_contain_text("MB")
    button(model, "Unload").click()
    until(lambda: keyed.http.get("/v1/models/tiny").json()["state"] == "unloaded")
    refresh(page)
    button(model, "Load").click()
    expect(model.locator(".badge")).to_have_text(re.compile("^(loading|ready)"))
