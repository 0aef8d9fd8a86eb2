"""The page in headless Chromium. If SCREENSHOTS names a directory, screenshots are saved there."""

import os
import shutil
from pathlib import Path

import pytest
lazy from selenium import webdriver  # Only the `browser` extra installs it.

from support.endpoint import call_reply, multi_call_reply, stalled_reply, text_reply
from support.project import wait_until

pytestmark = pytest.mark.real_browser


class Browser:
    def __init__(self, driver):
        self.driver = driver

    def find_elements(self, selector):
        return self.driver.find_elements("css selector", selector)

    def wait_for_text(self, selector, text):
        script = "return [...document.querySelectorAll(arguments[0])].map((node) => node.innerText).join()"
        wait_until(lambda: text in self.driver.execute_script(script, selector))

    def send_keys(self, *keys):
        webdriver.ActionChains(self.driver).send_keys(*keys).perform()

    def sign_in(self, api):
        self.driver.get(str(api.base_url))
        wait_until(lambda: self.find_elements("#token:focus"))
        self.send_keys(api.token, "\t", "Ops", "\n")
        self.wait_for_text("#inbox-heading", "Waiting for you")

    def check_viewport(self, name, width, height):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 500}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        assert self.driver.execute_script("return document.documentElement.scrollWidth") <= width
        if directory := os.environ.get("SCREENSHOTS"):
            self.driver.execute_script("scrollTo(0, 0)")
            self.driver.save_screenshot(Path(directory, f"{name}.png"))


@pytest.fixture
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or ""
    driver_path = shutil.which("chromedriver")
    assert options.binary_location and driver_path, "chromium and chromedriver must be on PATH"
    disabled_features = ["gpu", "quic", "background-networking", "component-update", "sync", "dev-shm-usage"]
    for flag in ["headless", "no-first-run", *(f"disable-{name}" for name in disabled_features)]:
        options.add_argument(f"--{flag}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver_path)) as driver:
        yield Browser(driver)
        assert [line for line in driver.get_log("browser") if line["source"] in ("javascript", "security")] == []


def test_page_starts_task_approves_one_call_and_denies_another(project, serve, browser):
    project.configure({"files": {"bundled": "files"}}, model={"price": {"input": 3, "output": 15}})
    (project.cwd / "CHANGELOG.md").write_text("# Changes\n\n## Unreleased\n- Faster search\n")
    changelog_arguments = {"path": "CHANGELOG.md", "content": "# Changes\n\n## 1.4.0\n- Faster search\n"}
    write_calls = (
        ("files__write_file", changelog_arguments),
        ("files__write_file", {"path": "VERSION", "content": "1.4.0\n"}),
    )
    project.add_replies(
        call_reply("files__read_file", {"path": "CHANGELOG.md"}, usage=(1180, 24)),
        multi_call_reply(
            *write_calls, text="I will name the release in the changelog and set the version.", usage=(1262, 96)
        ),
        text_reply("The changelog is ready. I left the version alone.", usage=(1420, 15)),
    )
    api = serve()
    browser.sign_in(api)
    browser.send_keys("\t", "Prepare release 1.4.0", "\t", "\n")
    browser.wait_for_text("#inbox-heading", "(2)")
    browser.wait_for_text("#timeline", "paused")
    browser.wait_for_text("#inbox .removed", "-## Unreleased")
    browser.wait_for_text("#inbox", "Asking because")
    browser.check_viewport("phone", 390, 1500)
    browser.check_viewport("page", 1200, 860)
    session_id = browser.driver.current_url.partition("#")[2]
    assert api.read_events(session_id)[1]["blocks"][0]["source"] == "typed"

    browser.find_elements("#inbox button")[0].click()
    browser.wait_for_text("#inbox-heading", "(1)")
    wait_until(
        lambda: browser.find_elements("#inbox-heading:focus") and browser.find_elements("#inbox[aria-busy=false]")
    )
    browser.send_keys("\t", "\t", "CI sets it.", "\t", "\t", "\n")
    browser.wait_for_text("#session-heading", "done")
    browser.wait_for_text("#timeline", "I left the version alone.")
    browser.wait_for_text("#timeline", "Allowed because the user approved it (Ops, on the page)")
    browser.wait_for_text("#totals", "3,997 tokens, 0.0136 USD")
    browser.check_viewport("done", 1200, 860)
    assert "1.4.0" in (project.cwd / "CHANGELOG.md").read_text() and not (project.cwd / "VERSION").exists()
    assert "CI sets it." in project.get_tool_results()[-1]


def test_page_shows_direct_call(project, serve, browser):
    assert project.run_command("call", "probe.write", '{"n": 7}', "--config", project.config_path).returncode == 0
    [summary] = project.run_json("sessions")[1]
    browser.sign_in(serve())
    browser.driver.execute_script("location.hash = arguments[0]", summary["session"])
    for expected_text in ("probe.write", '{"n":7}', "Allowed because", "done"):
        browser.wait_for_text("#timeline", expected_text)


def test_page_escapes_untrusted_text_and_cancels_active_run(project, serve, browser):
    markup = '<img src="/a.png"><a href="/b">b</a> ![c](/c.png) ' + "long" * 80
    project.add_replies(
        call_reply("probe__write", {"reply": markup, "to": "a\u200bb"}, text=markup), stalled_reply("Half a thought")
    )
    api = serve()
    session_id = api.start_run(markup)
    browser.sign_in(api)
    browser.wait_for_text("#inbox", r"a\u200bb")
    browser.find_elements("#inbox a")[0].click()
    browser.wait_for_text("#timeline", markup)
    browser.check_viewport("markup", 320, 1500)
    browser.find_elements("#inbox button")[0].click()
    browser.wait_for_text("#partial-reply", "Half a thought")
    browser.find_elements("summary")[0].click()
    browser.wait_for_text("details", markup)
    assert browser.find_elements("img, a:not([href^='#'])") == []

    browser.wait_for_text("#session-heading", "running")
    browser.find_elements("#cancel")[0].click()
    browser.wait_for_text("#session-heading", "interrupted")
    assert api.wait_for_result(session_id)["status"] == "interrupted"

    browser.driver.execute_script("sessionStorage.token = 'another'")
    browser.wait_for_text("#error-message", "The server rejected the token.")
    assert browser.find_elements("#login")[0].is_displayed() and not browser.find_elements("main")[0].is_displayed()
