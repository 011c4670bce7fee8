"""The examples in the README and docs/, for the tests that run them."""

import re

from tests.outside import ROOT


def blocks(page, language):
    found = re.findall(rf"(?ms)^```{language}\n(.*?)^```$", (ROOT / page).read_text())
    assert found, f"{page} has no {language} example"
    return found


def pointed_at(url, example):
    """The example, with the test's own server in place of the default address."""
    assert "http://127.0.0.1:8080" in example
    return example.replace("http://127.0.0.1:8080", url)
