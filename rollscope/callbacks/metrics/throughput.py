"""Speed, measured on the host between the arrivals of packets."""

from rollscope.callbacks.part import Part
from rollscope.core.callback import Host
from rollscope.core.host.stopwatch import Arrival
from rollscope.core.records import Record


class Throughput(Part):
    """Measures speed from the second packet on, since nobody knows when the first one's work began."""

    def on_start(self, reporter: Host) -> None:
        self._latest: Arrival | None = None
        self._rate: float | None = None

    def on_report(self, record: Record, reporter: Host) -> None:
        arrival, earlier = reporter.arrival, self._latest
        if arrival is None:
            return
        if arrival is not earlier:
            self._rate = None
            if earlier and arrival.step > earlier.step and arrival.seconds > earlier.seconds:
                self._rate = (arrival.step - earlier.step) / (arrival.seconds - earlier.seconds)
            self._latest = arrival
        values = {
            "throughput/train_sps": self._rate,
            "throughput/compile_seconds": reporter.stopwatch.compiling.seconds,
            "throughput/logging_seconds": reporter.logging_seconds,
            "throughput/dropped_records": reporter.delivery.dropped or None,
        }
        record.add({key: value for key, value in values.items() if self.keeps(key)})
