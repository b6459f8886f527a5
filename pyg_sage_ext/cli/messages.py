"""The translation of argument names in messages to command-line flags."""

import ast
import re
import shlex

from pyg_sage_ext.io.tables.options import TableOptions

_SWITCHES = {"directed", "overwrite", "resume"}
_FLAGS = {
    *TableOptions.__annotations__,
    *_SWITCHES,
    "nodes",
    "user",
    "users",
    "item",
    "items",
    "history",
    "root",
    "links",
    "dtype",
}


def replace_argument_names(message: str) -> str:
    """Return `message` with each quoted argument, such as `unknown='drop'`, as its flag."""
    message = message.replace("`schema=model.schema`", "--like RUN")
    return re.sub(r"`(\w+)(?:=([^`]*))?`", _format_flag, message)


def _format_flag(match: re.Match[str]) -> str:
    name, literal = match.groups()
    if name not in _FLAGS:
        return match[0]
    if (name, literal) == ("directed", "False"):
        return "--undirected"
    flag = "--" + name.replace("_", "-")
    if literal is None or name in _SWITCHES:
        return flag
    try:
        value = ast.literal_eval(literal)
    except (ValueError, SyntaxError):
        return match[0]
    value = str(value).lower() if isinstance(value, bool) else value
    return shlex.join([flag, *map(str, value if isinstance(value, list) else [value])])
