"""Pieces that every part needs. Those that load nothing heavy are imported from here."""

from pentimento.common.errors import InputError, MissingExtraError, format_list, prefix_errors, require
from pentimento.common.files import PathLike, atomic_write, check_writable, write_bytes_atomically
from pentimento.common.notices import Code, Notice, merge_notices, notice, warn
from pentimento.common.progress import Progress, Stages, Steps, stepper
