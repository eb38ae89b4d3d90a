"""Turns a request to stop into an exception in the main thread, and sees that the process does stop."""

import os
import signal
import threading
import time
from types import FrameType

from shard.system.logs import finish_log

UNWIND_SECONDS = 8.0


class Interrupted(BaseException):
    def __init__(self, signum: int) -> None:
        super().__init__(signal.Signals(signum).name)
        self.signum = signum


class StopSignals:
    """The first SIGTERM, SIGINT or SIGHUP raises Interrupted. A second Ctrl-C ends the process at once.

    A download can keep the exception waiting for minutes. So a thread ends the process `patience` seconds
    after the signal; the children then die by themselves.
    """

    def __init__(self, is_clean_exit: bool) -> None:
        self.patience = UNWIND_SECONDS
        self._is_clean_exit = is_clean_exit
        self._stopping = False
        self._signums = [signal.SIGTERM, signal.SIGINT]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
            self._signums.append(signal.SIGHUP)

    def install(self) -> None:
        read_end, write_end = os.pipe()
        os.set_blocking(write_end, False)
        signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
        threading.Thread(target=self._enforce, args=(read_end,), daemon=True).start()
        for signum in self._signums:
            signal.signal(signum, self._handle)

    def hold(self) -> None:
        """The process is on its way out already, and a signal must not replace the reason."""
        self._stopping = True

    def status(self, signum: int) -> int:
        return 0 if self._is_clean_exit else 128 + signum

    def _handle(self, signum: int, _: FrameType | None) -> None:
        if not self._stopping:
            self._stopping = True
            raise Interrupted(signum)
        if signum == signal.SIGINT:
            os._exit(128 + signum)

    def _enforce(self, read_end: int) -> None:
        while (signum := os.read(read_end, 1)[0]) not in self._signums:
            pass
        time.sleep(self.patience)
        finish_log(0)
        os._exit(self.status(signum))
