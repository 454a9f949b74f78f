"""Records kept in lists, for tests and notebooks."""

from dataclasses import replace

from rollscope.core.logger import Logger, RunInfo
from rollscope.core.records import SUMMARY_RUN, Record
from rollscope.loggers.trackers import DIAGNOSIS_KEY


class MemoryLogger(Logger):
    """Keeps every record, so it grows with the run.

    Attributes:
        records: Each seed's records, in the order they were sent. Under `Level.HEALTH`, the last
            one of each group has its summary in `media["diagnosis"]`.
        summaries: The records that summarise several seeds.
    """

    def __init__(self) -> None:
        self.records: list[Record] = []
        self.summaries: list[Record] = []

    def start(self, info: RunInfo) -> None:
        if info.resume_step is not None:
            for records in (self.records, self.summaries):
                records[:] = [record for record in records if record.step <= info.resume_step]

    def write(self, record: Record) -> None:
        (self.summaries if record.run == SUMMARY_RUN else self.records).append(record)

    def write_diagnosis(self, text: str, step: int, group: str) -> None:
        for index in reversed(range(len(self.records))):
            if (last := self.records[index]).group == group:  # other loggers share it, so it is copied
                self.records[index] = replace(last, media={DIAGNOSIS_KEY: text, **last.media})
                return
