"""Makes SIGTERM and SIGHUP end a command as Ctrl-C does, so that it saves its work and cleans up."""

import os
import signal

OUTPUT_DESCRIPTORS = (1, 2)
"""The file descriptors of standard output and standard error."""


class TerminationHandler:
    """Converts SIGTERM and SIGHUP into `KeyboardInterrupt` in the main thread."""

    def __init__(self) -> None:
        self.received_signal: signal.Signals | None = None
        """The first signal received. It is not stored on the exception, which Ray may replace."""
        self._terminal_descriptors: list[int] = []

    def register_signals(self) -> None:
        """Register the signal handlers. Call this from the main thread."""
        self._terminal_descriptors = list(filter(os.isatty, OUTPUT_DESCRIPTORS))
        signal.signal(signal.SIGTERM, self._handle_sigterm)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # `nohup` ignores SIGHUP.
            signal.signal(signal.SIGHUP, self._handle_sighup)

    def _handle_sigterm(self, *_: object) -> None:
        self.received_signal = self.received_signal or signal.SIGTERM
        raise KeyboardInterrupt

    def _handle_sighup(self, *_: object) -> None:
        for descriptor in self._terminal_descriptors:
            if not os.isatty(descriptor):  # The terminal is closed, so every write to it would fail.
                os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        # Both the shell and the kernel send SIGHUP, and a second interrupt would abort the snapshot.
        if self.received_signal is None:
            self.received_signal = signal.SIGHUP
            signal.raise_signal(signal.SIGTERM)  # A command such as `serve` has its own SIGTERM handler.
