"""The Python part of docs/first-programs.md, run as the page says."""

import pathlib
import re

PAGE = (pathlib.Path(__file__).parents[2] / "docs/first-programs.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def test_the_two_programs_print_what_the_page_shows(peer):
    sender, receiver = map(peer, blocks("python"))
    assert [receiver.process.stdout.read()] == blocks("text")
    receiver.finish()
    sender.finish()
