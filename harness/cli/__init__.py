"""The command line. Each command imports its Python function only when it runs."""

import importlib
import logging
import pkgutil
import signal
import sys
from typing import NoReturn

import typer

from harness.errors import Exit, InputError, MeasurementError
from harness.progress import log

app = typer.Typer(
    help="Fuse ONNX graphs, measure whether they got faster, and catch regressions.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.callback()(lambda: None)
for _module in pkgutil.iter_modules(__path__):
    _command = getattr(importlib.import_module(f"{__name__}.{_module.name}"), "command", None)
    if _command:
        app.command(_module.name.rstrip("_"))(_command)


def _fail(error: Exception, code: Exit) -> NoReturn:
    print(f"fusebench: {error}", file=sys.stderr)
    sys.exit(code)


def main() -> None:
    log.addHandler(logging.StreamHandler(sys.stderr))
    log.setLevel(logging.INFO)
    # Unwinding, rather than dying, lets workers be stopped and partial files removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="fusebench")
    except (InputError, OSError) as error:
        _fail(error, Exit.BAD_INPUT)
    except MeasurementError as error:
        _fail(error, Exit.NOT_MEASURED)
