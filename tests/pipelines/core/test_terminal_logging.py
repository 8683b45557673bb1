"""The packages' log records are printed as plain lines on standard error."""

import logging

from pipelines.core.terminal_logging import install_terminal_handler


def test_terminal_handler_installed_twice_prints_info_once_verbatim(capsys):
    install_terminal_handler()
    install_terminal_handler()
    message = "[bold]text[/] :smile: " + "long " * 100 + "line"
    logging.getLogger("model.example").info("%s", message)
    logging.getLogger("model.example").debug("This is below the level.")
    assert capsys.readouterr() == ("", f"{message}\n")
