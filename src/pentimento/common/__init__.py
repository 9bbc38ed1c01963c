"""Pieces that every part needs. Those that load nothing heavy are imported from here."""

from pentimento.common.errors import InputError, MissingExtraError, listed, require, titled
from pentimento.common.files import PathLike, atomic, check_writable, write_whole
from pentimento.common.notices import Code, Notice, notice, said_once, warn
from pentimento.common.progress import Progress, Stages, Steps, stepper
