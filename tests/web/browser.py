"""Starts Chromium, and does on the page what a person would."""

import contextlib
import shutil

from playwright.sync_api import expect, sync_playwright

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",  # the page must need no network
]
PHONE = {"viewport": {"width": 390, "height": 780}, "is_mobile": True, "has_touch": True}
# Shows a text, growing through `cuts`, and returns its HTML.
SHOW = """async ([text, cuts]) => {
    const markdown = new (await import("./js/markdown.js")).Markdown();
    for (const cut of cuts) markdown.update(text.slice(0, cut), true);
    markdown.update(text);
    document.getElementById("thread").replaceChildren(markdown.node);
    return markdown.node.innerHTML;
}"""

expect.set_options(timeout=60_000)


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def send(page, text):
    """Returns the answer, which may still be growing."""
    expect(page.locator("#model")).not_to_have_value("")
    count = page.locator(".answer").count()
    page.fill("#prompt", text)
    page.click("#send")
    return page.locator(".answer").nth(count)


def ended(answer):
    """Returns the answer's text, without its reasoning."""
    expect(answer).to_have_attribute("aria-busy", "false")
    return answer.locator("> .markdown")


def ask(page, text):
    return ended(send(page, text))


def configure(page, **values):
    button(page, "Settings").click()
    for name, value in values.items():
        page.fill(f"#settings [name={name}]", value)
    button(page, "Done").click()


def upload(page, field, name, data):
    page.set_input_files(field, {"name": name, "mimeType": "application/octet-stream", "buffer": data})


def downloaded(page, name):
    with page.expect_download() as download:
        button(page, name).click()
    return download.value.path().read_bytes()
