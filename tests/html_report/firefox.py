"""Opens pages in the system's Firefox. Playwright drives only a build of its own, so this takes Selenium."""

import shutil
from contextlib import contextmanager

import pytest


@contextmanager
def firefox():
    """Gives the driver, and a list that collects the errors and warnings of its pages."""
    binary, geckodriver = shutil.which("firefox") or shutil.which("firefox-esr"), shutil.which("geckodriver")
    if not binary or not geckodriver:
        pytest.skip("no Firefox and geckodriver on PATH")
    webdriver = pytest.importorskip("selenium.webdriver")
    options, faults = webdriver.FirefoxOptions(), []
    options.binary_location, options.enable_bidi = binary, True
    options.add_argument("--headless")
    options.set_preference("dom.w3c_touch_events.enabled", 1)
    with webdriver.Firefox(options, webdriver.FirefoxService(geckodriver)) as driver:
        driver.script.add_javascript_error_handler(faults.append)
        driver.script.add_console_message_handler(faults.append)
        driver.implicitly_wait(20)
        yield driver, faults


def show(driver, path, width):
    viewport = {"width": width, "height": 800}
    driver.browsing_context.set_viewport(context=driver.current_window_handle, viewport=viewport)
    driver.get(path.as_uri())
    find(driver, "body[data-ready]")


def find(driver, selector):
    return driver.find_element("css selector", selector)


def tap(driver, selector):
    from selenium.webdriver.common.actions.action_builder import ActionBuilder
    from selenium.webdriver.common.actions.pointer_input import PointerInput

    target = find(driver, selector)
    driver.execute_script("arguments[0].scrollIntoView({block: 'center'})", target)
    actions = ActionBuilder(driver, mouse=PointerInput("touch", "finger"), duration=0)
    actions.pointer_action.move_to(target).pointer_down().pointer_up()
    actions.perform()
