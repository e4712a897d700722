"""Conversations in the browser and in files."""

import json
import threading

from playwright.sync_api import expect

from tests.web.browser import ask, button, configure, downloaded, ended, send, upload

# Files that people have exported must stay readable, so this is never regenerated.
QUESTION = {"id": "q", "parent": None, "created": 1, "role": "user", "content": "Why?"}
ANSWER = {"id": "a", "parent": "q", "created": 2, "role": "assistant", "content": "So.", "finish": "stop"}
CONVERSATION = {"id": "c", "title": "Old", "updated": 2, "leaf": "a", "messages": [QUESTION, ANSWER]}
VERSION_1 = {"format": "halfbyte-chat", "version": 1, "conversations": [CONVERSATION]}


def start_new(page):
    button(page, "New chat").click()
    expect(page.locator("#welcome")).to_be_visible()


def test_an_export_imports_whole_into_another_browser(visit, page, server):
    configure(page, key="sesame")
    server.script = [{"reasoning_content": "Hm."}, "**Yes.**"]
    upload(page, "#attach-files", "a.txt", b"text")
    ask(page, "Is it? 🙂")
    button(page, "Regenerate").click()
    ended(page.locator(".answer"))
    button(page, "Export this conversation").click()
    assert (
        downloaded(page, "Export as Markdown")
        .decode()
        .endswith("Is it? 🙂\n\n## first\n\n> Hm.\n\n**Yes.**\n")
    )
    exported = downloaded(page, "Export all")
    assert b"sesame" not in exported
    assert len(json.loads(exported)["conversations"][0]["messages"]) == 3

    other = visit(server.url)
    for notice in ("Imported 1 conversation.", "nothing new"):
        upload(other, "#import-file", "all.json", exported)
        expect(other.locator("#notices")).to_contain_text(notice)
    other.click("#conversations a")
    button(other, "Export this conversation").click()
    assert json.loads(downloaded(other, "Export as JSON")) == json.loads(exported)


def test_version_1_is_read_and_a_bad_file_changes_nothing(page):
    def damaged(**changes):
        return VERSION_1 | {"conversations": [CONVERSATION, CONVERSATION | changes]}

    for number, (file, cause) in enumerate(
        [
            ([], "is not an export"),
            (VERSION_1 | {"version": 2}, "has format version 2"),
            (damaged(leaf="gone"), "is damaged"),
            (damaged(messages=[QUESTION | {"parent": "a"}, ANSWER]), "is damaged"),
            (damaged(messages=[QUESTION, ANSWER | {"usage": {"output_speed": "fast"}}]), "is damaged"),
            (damaged(messages=[QUESTION | {"attachments": [None]}, ANSWER]), "is damaged"),
        ]
    ):
        upload(page, "#import-file", f"{number}.json", json.dumps(file).encode())
        expect(page.locator("#notices")).to_contain_text(f"{number}.json {cause}")
    assert json.loads(downloaded(page, "Export all"))["conversations"] == []
    upload(page, "#import-file", "old.json", json.dumps(VERSION_1).encode("utf-16"))
    page.get_by_role("link", name="Old").click()
    expect(page.locator(".bubble, .answer > .markdown")).to_have_text(["Why?", "So."])


def test_search_rename_delete_and_undo(page, server):
    for question, answer in (("one", "A Needle."), ("two", "Hay.")):
        start_new(page)
        server.script = [answer]
        ask(page, question)
    titles = page.locator("#conversations a")
    page.fill("#search", "needle")
    expect(titles).to_have_text(["one"])
    titles.hover()
    button(page, "Rename").click()
    page.keyboard.type("found\n")
    page.fill("#search", "")
    expect(titles).to_have_text(["two", "found"])
    titles.last.hover()
    button(page, "Delete").click()
    expect(titles).to_have_text(["two"])
    button(page, "Undo").click()
    page.get_by_role("link", name="found").click()
    expect(page.locator(".answer")).to_contain_text("A Needle.")


def test_an_answer_goes_on_out_of_sight_and_other_tabs_see_it(page, server):
    pause = threading.Event()
    server.script = ["Half", pause, " and the rest."]
    expect(send(page, "one")).to_contain_text("Half")
    tab = page.context.new_page()
    tab.goto(page.url)
    expect(tab.locator(".answer")).to_contain_text("HalfUnfinished.")  # what a crash would leave
    start_new(page)
    server.script = ["Other."]
    expect(ask(page, "two")).to_have_text("Other.")
    pause.set()
    expect(tab.locator(".answer > .markdown")).to_have_text("Half and the rest.")
    ask(tab, "three")
    page.get_by_role("link", name="one").click()
    expect(page.locator(".answer > .markdown")).to_have_text(["Half and the rest.", "Other."])


def test_a_newer_pages_storage_is_left_alone_and_chat_still_works(browser, server):
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(f"{server.url}/icon.svg")
        page.evaluate("new Promise((done) => (indexedDB.open('halfbyte', 2).onsuccess = () => done()))")
        page.goto(server.url)
        expect(page.locator("#notices")).to_contain_text("a newer halfbyte wrote it")
        expect(ask(page, "Hello")).to_have_text("Hello.")
        button(page, "Export this conversation").click()
        assert b"Hello." in downloaded(page, "Export as JSON")
