"""Results in, figures and HTML out. The pieces that the reports in its folders share are imported from here."""

from pentimento.common.report.base import Report
from pentimento.common.report.cells import format_percent, format_score_columns, format_setting
from pentimento.common.report.page import Block, CollapsedTable, Page, Plot, Section
