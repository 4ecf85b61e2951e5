"""Parsing of rendered reports."""

from html.parser import HTMLParser

from markdown_it import MarkdownIt


class HtmlDocument(HTMLParser):
    """The start tags, with their attributes, and the text content of `source`."""

    def __init__(self, source):
        super().__init__()
        self.tags = []
        self.text = ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def get_structure(self):
        """Return the tags with their attribute names, but without values or text."""
        return [(tag, sorted(attributes)) for tag, attributes in self.tags]


def parse_markdown(source):
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    return HtmlDocument(parser.render(source))
