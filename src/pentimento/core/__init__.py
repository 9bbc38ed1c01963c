"""Pieces that every part needs. Those that load nothing heavy are imported from here."""

from pentimento.core.errors import InputError, MissingExtraError, listed, require, titled
from pentimento.core.files import PathLike, atomic, check_writable, write_whole
from pentimento.core.notices import Code, Notice, notice, said_once, warn
from pentimento.core.progress import Progress, Steps, Stretches, stepper
