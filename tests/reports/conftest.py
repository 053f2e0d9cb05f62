from html.parser import HTMLParser

import pytest
import report_examples

import loadmaster as lm


class Parsed(HTMLParser):
    """A page as a reader meets it."""

    def __init__(self, html):
        super().__init__()
        self.html, self.tags, self.texts, self.open = html, [], [], []
        self.feed(html)
        self.text = "\n".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag not in ("meta", "link"):
            self.open.append(tag)

    def handle_endtag(self, tag):
        assert self.open.pop() == tag

    def handle_data(self, data):
        if data.strip() and self.open[-1:] != ["style"]:
            self.texts.append(data)

    def of_class(self, name):
        return [attributes for _, attributes in self.tags if name in attributes.get("class", "").split()]


@pytest.fixture(scope="session")
def read():
    return lambda result: Parsed(lm.report(result))


@pytest.fixture(scope="session")
def examples():
    return report_examples


@pytest.fixture(scope="session")
def results(examples, tmp_path_factory):
    return examples.results(tmp_path_factory.mktemp("examples"))
