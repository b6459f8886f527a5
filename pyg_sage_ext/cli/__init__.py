"""The `pyg-sage` command. Help imports nothing heavy."""

import logging
import sys
import warnings
from collections.abc import Sequence

from jsonargparse import ArgumentError

from pyg_sage_ext.cli.messages import replace_argument_names
from pyg_sage_ext.cli.parser import parse_arguments
from pyg_sage_ext.signals import SIGTERM_EXIT_CODE, SigtermInterrupt, handle_sigterm

_INPUT_ERRORS = ValueError, IndexError, OSError, ImportError, FloatingPointError, MemoryError


class _FlagFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return replace_argument_names(super().format(record))


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    logger, handler = logging.getLogger("pyg_sage_ext"), logging.StreamHandler(sys.stdout)
    handler.setFormatter(_FlagFormatter())
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    # Importing PyG triggers this warning, and users cannot act on it.
    warnings.filterwarnings("ignore", "`torch.jit.script` is", FutureWarning)
    try:
        with handle_sigterm():
            command, arguments = parse_arguments(argv)
            from pyg_sage_ext.cli import commands

            getattr(commands, f"run_{command}")(arguments)
    except KeyboardInterrupt as interrupt:
        is_sigterm = isinstance(interrupt, SigtermInterrupt)
        print("pyg-sage:", "terminated" if is_sigterm else "interrupted", file=sys.stderr)
        return SIGTERM_EXIT_CODE if is_sigterm else 130
    except (ArgumentError, *_INPUT_ERRORS) as error:
        print(f"pyg-sage: error: {replace_argument_names(str(error))}", file=sys.stderr)
        return 1
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
    return 0
