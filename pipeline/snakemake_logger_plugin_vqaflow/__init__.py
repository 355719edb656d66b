"""The handler for `--logger vqaflow`, which Snakemake finds by this package's name."""

import logging

from snakemake_interface_logger_plugins.base import LogHandlerBase


class LogHandler(LogHandlerBase):
    writes_to_stream = has_filter = has_formatter = True
    writes_to_file = needs_rulegraph = False

    def __post_init__(self) -> None:
        # Imported here, because Snakemake imports every installed plugin, even for workflows that are not vqaflow's.
        from vqaflow.scheduler.log_handler import LogPrinter

        self.printer = LogPrinter()

    def emit(self, record: logging.LogRecord) -> None:
        self.printer.print_record(record)
