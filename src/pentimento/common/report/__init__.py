"""Results in, figures and HTML out. The pieces that the reports in its folders share are imported from here."""

from pentimento.common.report.base import Report
from pentimento.common.report.cells import in_units, share, typed
from pentimento.common.report.page import Block, Folded, Page, Plot, Section
