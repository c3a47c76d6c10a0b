"""Forwards the job's standard output and error unchanged, and gives a copy to a listener."""

import fcntl
import os
import select
import termios
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from trainsitter.guard import guard
from trainsitter.process.arrivals import ArrivalOrder

_CHUNK_SIZE = 1 << 18
_SMALL_READ_SIZE = 2048
_BATCHING_PAUSE = 0.015
_MAX_READ_AHEAD = 8 << 20
_MAX_CATCH_UP = 1 << 20  # beyond this, a blocked stream must hold the job up as it would without us
_NAMES = {1: "standard output", 2: "standard error"}

Listener = Callable[[int, bytes], None]
Warn = Callable[[str], None]


def plug_closed_descriptors() -> list[int]:
    """Open /dev/null on each of 0, 1 and 2 that our caller closed, and return those descriptors.

    Otherwise the next file that we open would take that number.
    """
    closed = []
    for descriptor in (0, 1, 2):
        try:
            os.fstat(descriptor)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
            closed.append(descriptor)
    return closed


def write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:  # whoever shares it with us made it non-blocking
            _wait({descriptor: select.POLLOUT})


def _wait(wanted: dict[int, int]) -> None:
    poller = select.poll()
    for descriptor, events in wanted.items():
        poller.register(descriptor, events)
    poller.poll()


class Channel:
    """Forwards one stream in a thread of its own, so that a blocked stdout holds up neither stderr nor signals."""

    def __init__(self, target: int) -> None:
        self.target = target
        self.is_terminal = False
        self.mid_line = False
        self.blocked_since: float | None = None
        self.still_held = False
        """After `finish`, this says whether some process can still write to the stream."""
        self.read_end, self.write_end = self._open()
        os.set_blocking(self.read_end, False)
        self._finishing = False
        self._interrupt = os.pipe()
        for descriptor in self._interrupt:
            os.set_blocking(descriptor, False)
        self._thread: threading.Thread | None = None
        self._reading = threading.Lock()
        self._read_ahead = bytearray()
        self._other: Channel | None = None
        self._arrivals: ArrivalOrder | None = None
        self._listener: Listener | None = None
        self._warn: Warn = lambda message: None

    def _open(self) -> tuple[int, int]:
        """Return both ends of a pseudo-terminal if the target is a terminal, and of a pipe otherwise."""
        if os.isatty(self.target):
            with suppress(OSError, termios.error):
                read_end, write_end = os.openpty()
                modes = termios.tcgetattr(self.target)
                modes[1] &= ~termios.OPOST  # the real terminal turns \n into \r\n; once is enough
                termios.tcsetattr(write_end, termios.TCSANOW, modes)
                self.is_terminal = True
                return read_end, write_end
        read_end, write_end = os.pipe()
        with suppress(OSError, AttributeError):
            fcntl.fcntl(read_end, fcntl.F_SETPIPE_SZ, _CHUNK_SIZE)
        return read_end, write_end

    def keep_order_with(self, other: "Channel") -> None:
        """When output waits in both streams, give the listener first the one that began to wait first.

        Otherwise the order in the log would depend on which thread gets a CPU, and a verdict depends on that order.
        """
        self._other, other._other = other, self
        self._arrivals = other._arrivals = ArrivalOrder([self.read_end, other.read_end])
        other._reading = self._reading

    def copy_window_size(self) -> bool:
        """Copy the terminal's size to the pseudo-terminal. Return whether it changed."""
        with suppress(OSError):
            if self.is_terminal:
                size = fcntl.ioctl(self.target, termios.TIOCGWINSZ, bytes(8))
                if size != fcntl.ioctl(self.read_end, termios.TIOCGWINSZ, bytes(8)):
                    fcntl.ioctl(self.read_end, termios.TIOCSWINSZ, size)
                    return True
        return False

    def listen(self, listener: Listener, warn: Warn) -> None:
        self._listener, self._warn = listener, warn

    def start(self) -> None:
        os.close(self.write_end)
        self._thread = threading.Thread(target=self._forward, name="output", daemon=True)
        self._thread.start()

    def _forward(self) -> None:
        writable = True
        small_reads = 0
        last_read = 0.0
        bytes_left = 8 * _CHUNK_SIZE  # once the job has ended, a process that keeps writing must not hold us up
        while bytes_left > 0 and (data := self._read()):
            if self._finishing:
                bytes_left -= len(data)
            self.mid_line = not data.endswith(b"\n")
            self.blocked_since = time.monotonic()
            try:
                write_all(self.target, data)
            except OSError as error:
                if writable:
                    self._warn(f"cannot write to {_NAMES[self.target]} ({error.strerror}); the job runs on")
                writable = False
            self.blocked_since = None
            # Waking for each line of a job that prints hundreds a second would show in its step time.
            if len(data) < _SMALL_READ_SIZE and time.monotonic() - last_read < 2 * _BATCHING_PAUSE:
                small_reads += 1
            else:
                small_reads = 0
            last_read = time.monotonic()
            if small_reads > 20 and not self._finishing:
                time.sleep(_BATCHING_PAUSE)
        self.still_held |= bytes_left <= 0
        with self._reading:
            self._listener = None  # The pipe may be closed now, so the other channel must leave it alone.

    def _read_in_turn(self) -> bytes:
        if self._other and self._arrivals and self._arrivals.take_earlier(self.read_end):
            self._other._catch_up()
        return self._read_and_notify()

    def _read_and_notify(self) -> bytes:
        data = os.read(self.read_end, _CHUNK_SIZE)
        with guard("keeping the job's output") as keeping:
            if data and self._listener is not None:
                self._listener(self.target, data)
        if keeping.failed:
            self._listener = None
            self._warn(f"stopped keeping {_NAMES[self.target]} after an internal error: {keeping.error!r}")
        return data

    def _catch_up(self) -> None:
        """Give the listener what waits in the pipe, and leave it to this channel's thread to forward."""
        with suppress(OSError):
            if self._listener is not None and len(self._read_ahead) < _MAX_CATCH_UP:
                self._read_ahead += self._read_and_notify()
                self._wake()

    def _wake(self) -> None:
        with suppress(BlockingIOError):  # A full pipe wakes the thread just as well.
            os.write(self._interrupt[1], b".")

    def read_ahead(self) -> None:
        """Give the listener what the job has written while forwarding is blocked.

        This is for a job that is being stopped. Its last output must be stored, whether or not it can be forwarded.
        """
        with self._reading, suppress(OSError):
            for _ in range(64):
                if self.blocked_since is None or not (data := self._read_and_notify()):
                    break
                if len(self._read_ahead) < _MAX_READ_AHEAD:
                    self._read_ahead += data

    def _read(self) -> bytes:
        while True:
            finishing = self._finishing
            try:
                with self._reading:
                    data, self._read_ahead = bytes(self._read_ahead), bytearray()
                    return data or self._read_in_turn()
            except BlockingIOError:
                if finishing:
                    self.still_held = True
                    return b""
                _wait({self.read_end: select.POLLIN, self._interrupt[0]: select.POLLIN})
                with suppress(BlockingIOError):
                    os.read(self._interrupt[0], _CHUNK_SIZE)
            except OSError:  # a pseudo-terminal raises this when its last writer has closed it
                return b""

    def finish(self, timeout: float) -> bool:
        """Forward what has been written, without waiting for the end of the stream. Return whether that is done."""
        if not self._finishing:
            self._finishing = True
            self._wake()
        if self._thread is not None:
            self._thread.join(timeout)
        return self._thread is None or not self._thread.is_alive()

    def close(self) -> None:
        if self._arrivals is not None:
            self._arrivals.close(self.read_end)
        unused = [self.write_end] if self._thread is None else []
        for descriptor in (self.read_end, *self._interrupt, *unused):
            os.close(descriptor)


def open_channels() -> list[Channel]:
    """Return a channel each for stdout and stderr, or one for both if they go to one place, to keep their order."""
    together = os.path.samestat(os.fstat(1), os.fstat(2)) and _same_access(1, 2)
    channels = [Channel(1)] if together else [Channel(1), Channel(2)]
    if not together:
        channels[0].keep_order_with(channels[1])
    for channel in channels:
        channel.copy_window_size()
    return channels


def start_channels(channels: list[Channel], listener: Listener, warn: Warn) -> None:
    """Start forwarding. Every channel gets its listener first, since the thread of one may read for the other."""
    for channel in channels:
        channel.listen(listener, warn)
    for channel in channels:
        channel.start()


def _same_access(first: int, second: int) -> bool:
    return fcntl.fcntl(first, fcntl.F_GETFL) & os.O_ACCMODE == fcntl.fcntl(second, fcntl.F_GETFL) & os.O_ACCMODE
