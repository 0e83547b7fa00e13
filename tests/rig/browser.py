import os

from selenium import webdriver


def open_browser(program, folder, phone_width=None):
    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium")
    for flag in (
        "headless",
        "disable-gpu",
        "disable-quic",
        "disable-background-networking",
        "disable-component-update",
        "disable-dev-shm-usage",
        "disable-sync",
        "no-first-run",
        "no-proxy-server",
        "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",  # as on an offline cluster
        "window-size=1300,1000",
        f"user-data-dir={folder}",
        *(["no-sandbox"] if os.geteuid() == 0 else []),
    ):
        options.add_argument(f"--{flag}")
    if phone_width:
        metrics = {"width": phone_width, "height": 800, "touch": True}
        options.add_experimental_option("mobileEmulation", {"deviceMetrics": metrics})
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    return webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver")))


def texts(browser, selector, what="innerText"):
    """In one go, since the page replaces its parts."""
    script = "return [...document.querySelectorAll(arguments[0])].map(e => e[arguments[1]])"
    return browser.execute_script(script, selector, what)


def find(browser, selector):
    return browser.find_element("css selector", selector)
