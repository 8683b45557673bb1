"""Each module in this package is a command, and its docstring is the command's help text.

A module defines `add_arguments(parser)` and `run(arguments)`, which returns the object that `--json` prints.
An optional `show(result)` prints that object as text. Slow imports go inside `run`, because `prospect --help`
imports every command's module.
"""
