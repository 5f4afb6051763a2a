import re

import pytest
import typer

from lossbook.cli.main import make_app
from lossbook.flows.options.headings import Heading

GROUP = typer.main.get_command(make_app())
COMMANDS = {name: command for name, command in GROUP.commands.items() if name != "server"}
SERVER = {f"server {name}": command for name, command in GROUP.commands["server"].commands.items()}
EVERY = GROUP.commands | SERVER


def sections(text):
    """The lines under each heading of a help page."""
    return dict(re.findall(r"^(\S.*):\n((?:  .*\n)+)", text, re.MULTILINE))


@pytest.mark.parametrize("name", EVERY)
def test_every_commands_help_has_an_example(cli, name):
    assert f"  lossbook {name}" in cli(*name.split(), "--help").out.split("Example")[1]


def test_every_command_is_listed_once_with_its_whole_first_paragraph(cli):
    listed = cli("--help").out + cli("server", "--help").out
    for name, command in EVERY.items():
        summary = command.help.split("\n\n")[0]
        assert re.fullmatch(r"[A-Z].*\w\.", summary) and ". " not in summary, name
        assert len(re.findall(rf"^  {name.split()[-1]} +{re.escape(summary)}$", listed, re.MULTILINE)) == 1, name


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_is_under_one_heading_and_no_list_is_long(cli, name):
    found = sections(cli(name, "--help").out)
    found.pop("Arguments", None)
    assert list(found) == [heading.value for heading in Heading if heading.value in found]

    flags = [re.findall(r"^  (?:-h, )?(--[\w-]+)", lines, re.MULTILINE) for lines in found.values()]
    options = [one for one in COMMANDS[name].params if one.param_type_name == "option"]
    assert sorted(flag for some in flags for flag in some) == sorted(["--help", *(one.opts[0] for one in options)])
    assert max(map(len, flags)) <= 10
    assert all(one.help.endswith(".") for one in options)
    assert all(f"  {one.opts[0]} " in found[Heading.MAIN.value] for one in options if one.required)
