"""Puts tracebacks back together, one writer at a time, whatever came between their lines."""

import re
import sys
from collections.abc import Callable
from typing import Literal

from trainsitter.logs.decoding import printable
from trainsitter.logs.frames import is_users, parse_frame
from trainsitter.logs.lines import Line, Writer
from trainsitter.logs.prefixes import is_stamped
from trainsitter.logs.progress import parse_progress
from trainsitter.logs.trace import Kind, Link, Part, Trace
from trainsitter.model.verdict import Location

__all__ = ["FAULT", "Kind", "Link", "Part", "Trace", "TracebackReader", "parse_traceback"]

_State = Literal["idle", "frames", "rich", "message", "fault"]
FAULT = "Fatal Python error"

_MOST_MESSAGE_LINES = 60
_MOST_TEXT_LINES = 400
_MOST_PARTS = 24
_MOST_FOREIGN_LINES = 200

_HEADER = re.compile(r"Traceback \(most recent call last\)")
_NAME = r"(?:[A-Za-z_]\w*\.|<locals>\.)*"
_KNOWN_EXCEPTION = re.compile(
    rf"({_NAME}(?:(?:[A-Z_]\w*)?(?:Error|Exception)\w{{0,12}}|KeyboardInterrupt|StopIteration|SystemExit)(?:\([\w.]+\))?)"
    r"(?:: ?(.*)|\s*)$"
)
_DOTTED_EXCEPTION = re.compile(rf"((?:[A-Za-z_]\w*\.)+{_NAME}(?:[A-Z]\w+|\w*error|timeout))(?:: ?(.*)|\s*)$")
_ANY_EXCEPTION = re.compile(r"(?!Epoch|Step|Train|Valid|Load|Note|Warn|Info|Node|Map\b)([A-Z][a-z]\w+)(?:: (.*))?$")
_CHAIN = re.compile(r"(The above exception was the direct cause)|During handling of the above exception")
_TROUBLE = r"(?i:fail|error|except|could ?n|cannot|unable|problem|trouble|wrong|timed? ?out|traceback|:\s*$)"
_KINDS: tuple[tuple[Kind, re.Pattern[str]], ...] = (
    ("ignored", re.compile(r"Exception ignored|--- Logging error ---|Error in atexit|Error in sys\.excepthook")),
    ("thread", re.compile(r"Exception in thread |Unhandled exception in thread|exception was never retrieved")),
    ("child", re.compile(r"Process [\w:-]+:\s*$")),
    # Any message may happen to stand above a crash. One that a traceback was logged with speaks of trouble.
    ("logged", re.compile(rf"(?:\b(?:WARNING|WARN|INFO|DEBUG)\b|(?:^|\[)W\d{{3,4}} \d\d:).{{0,300}}?{_TROUBLE}")),
)
_SPAWNED = re.compile(r"-- Process (\d{1,6}) terminated with the following error")
_EMBEDS_FRAMES = re.compile(r"ray::|defined at|in user code|from user code|Graph execution error|TorchScript")
# The compiler and Hydra end their own message with a colon, and give the real exception on the next line.
_ANNOUNCES_ANOTHER = re.compile(r"(?:backend='.{1,80}' raised|Error (?:in call to target|loading) '.{1,200}'):$")
_AS_REPR = re.compile(r"""^([\w.]+)\((['"]?)(.*)\2\)$""")
_TERMINATE = re.compile(r"terminate called after throwing an instance of '([^']+)'")
_GROUP_MARGIN = re.compile(r"\s*(?:\+-[-+ \d.]*$|[|+] ?)")
_RICH_FRAME = re.compile(r"(?P<file>.+?):(?P<line>\d{1,9}) ?in ?(?P<function>[\w.<>]+)$")
_POINTED_CODE = re.compile(r"\s*(?:❱|-*>) *(\d{1,9}) (.*)")
_BANNERS = ("=====", "```", "-" * 50, "usage: ", "trainsitter: ")  # torchrun, a pasted fence, mpirun, argparse, we
_DECORATION = re.compile(r"(?:(?:[╭┌+][─-]{1,400} |  [+|] (?:Exception Group )?|Original ))$")
# Before Python 3.11 an exception's line is written piece by piece, so ranks that fail together double each piece.
_DOUBLED = re.compile(
    r"(?:(?P<module>[\w.]{1,80}?)(?P=module)+\.{2,})?(?P<name>[A-Z]\w{2,60}?)(?P=name)+"
    r"(?P<colons>(?:: ){2,})(?P<message>.*)"
)


def _margin_like(prefix: str) -> re.Pattern[str] | None:
    """Return a pattern for a logger's prefix, whatever numbers it holds, or None if `prefix` cannot be one."""
    if not prefix.strip() or prefix[-1].isalnum() or len(prefix) > 300:
        return None
    words = re.split(r" *\d+", prefix.rstrip(" "))
    padding = len(prefix) - len(prefix.rstrip(" "))
    return re.compile(r" *\d{1,20}(?!\d)".join(map(re.escape, words)) + f"(?: {{{padding}}}| *$)")


def _undoubled(text: str) -> str:
    if ": : " not in text or not (doubled := _DOUBLED.match(text)):
        return text
    message, copies = doubled["message"], len(doubled["colons"]) // 2
    once = message[: len(message) // copies]
    name = ".".join(filter(None, (doubled["module"], doubled["name"])))
    return f"{name}: {once if once * copies == message else message}"


def _exception_under_frames(text: str) -> re.Match[str] | None:
    """Match a line whose first word can only be an exception's type."""
    bare = _undoubled(text.lstrip())
    if not text.startswith("   "):
        return _KNOWN_EXCEPTION.match(bare) or _DOTTED_EXCEPTION.match(bare)
    named = _KNOWN_EXCEPTION.match(bare)
    return named if named and named[2] else None


def _announced_exception(text: str) -> re.Match[str] | None:
    """Match an exception that is written as `Type: message`, or as its repr."""
    return _exception_under_frames(_AS_REPR.sub(r"\1: \3", text[:8000].strip()))


def _kind_of(context: str) -> Kind:
    return next((kind for kind, pattern in _KINDS if pattern.search(context)), "plain")


class _Assembler:
    """Builds the tracebacks of one writer. With `whole`, the text is known to be one traceback and nothing else."""

    def __init__(self, done: Callable[[Trace], None], mark: Callable[[], object], whole: bool) -> None:
        self._done, self._mark, self._whole = done, mark, whole
        self.trace: Trace | None = None
        self._state: _State = "idle"
        self._link: Link | None = None
        """How the next exception joins the chain, once a line has announced one."""
        self._margin: re.Pattern[str] | None = None
        """A logger's prefix that stood before the header, and may stand before every line."""
        self._previous = self._box_heading = ""
        self._ipython = self._grouped = self._after_frame = self._has_header = False
        self._in_current_thread = self._crashed_thread_seen = False
        self._foreign_lines = 0

    def finish(self) -> None:
        if self.trace is not None:
            self.trace.parts = [part for part in self.trace.parts if part.type or part.innermost]
            # Ray prints scraps of the tracebacks that it left out as repeats.
            is_scrap = self.trace.first.repeats and not any(part.type for part in self.trace.parts)
            if self.trace.parts and not is_scrap:
                self._done(self.trace)
        self.trace = self._link = self._margin = None
        self._state = "idle"
        self._grouped = False

    def feed(self, line: Line) -> bool:
        """Take in a line, and return whether it belongs to a traceback."""
        text = self._without_margins(line).rstrip()
        taken = self._take(line, text)
        if taken and self.trace is not None:
            if len(self.trace.text) >= _MOST_TEXT_LINES:
                del self.trace.text[_MOST_TEXT_LINES // 4]
            self.trace.text.append(sys.intern(text[:2000]))
        if text:
            self._previous = line.logged[:500]
        return taken

    def _without_margins(self, line: Line) -> str:
        text = line.text
        if self._margin and (margin := self._margin.match(text)):
            text = text[margin.end() :]
            line.stamped = is_stamped(text)
        if self._grouped and (margin := _GROUP_MARGIN.match(text)):
            text = text[margin.end() :]
            if "---" in margin[0]:
                self._link = "inner"
        return text

    def _take(self, line: Line, text: str) -> bool:
        if "Traceback (most" in text and (header := _HEADER.search(text)):
            return self._header(line, text[: header.start()], text[header.end() :])
        if "above exception" in text and self.trace is not None and (chain := _CHAIN.search(text)):
            self._link = "cause" if chain[1] else "context"
            self._state = "idle"
            return True
        if (fault := text.find(FAULT + ": ")) >= 0:
            self._open(line, "native", "fault")
            self._learn_margin(line, FAULT)
            self._in_current_thread = self._crashed_thread_seen = False
            return self._set_exception(line, FAULT, text[fault + len(FAULT) + 2 :], state="fault")
        if "terminate called after" in text and (thrown := _TERMINATE.search(text)):
            self._open(line, "native", "message")
            return self._set_exception(line, thrown[1], "")
        if self._state == "fault":
            return self._in_fault(line, text)
        if self._state == "rich":
            return self._in_box(text)
        if self._state == "frames":
            return self._in_frames(line, text)
        return self._outside(line, text)

    def _open(self, line: Line, kind: Kind, state: _State) -> Part:
        """Begin the next part of the chain if one was announced, else a new traceback."""
        link = self._link if kind != "native" else None
        if self.trace is None or link is None:
            self.finish()
            self.trace = Trace(line, kind, self._previous)
        elif len(self.trace.parts) >= _MOST_PARTS:
            del self.trace.parts[1]
        self.trace.parts.append(Part(link or "first"))
        self._state = state
        self._link = None
        self._foreign_lines = 0
        self._after_frame = False
        return self.trace.parts[-1]

    def _learn_margin(self, line: Line, start: str) -> None:
        """Take what stands before `start` for a prefix that the traceback's other lines may have too."""
        prefix = line.text.partition(start)[0]
        self._margin = _margin_like(_DECORATION.sub("", prefix[:800])) or self._margin

    def _frame_behind_a_logger(self, line: Line, text: str) -> Location | None:
        """Parse a frame behind a logger's prefix that the traceback's header did not reveal."""
        start = text.find('  File "')
        frame = parse_frame(text[start:]) if line.stamped and start > 0 else None
        if frame:
            self._learn_margin(line, '  File "')
        return frame

    def _header(self, line: Line, before: str, after: str) -> bool:
        rank = re.match(r": \(RANK (\d{1,7})\)", after)
        if self.trace is not None:
            if before.endswith("Original ") or rank or self._ends_in_quotes():
                self._link = "inner"
            elif self._whole:
                self._link = self._link or "inner"
        boxed = before.rstrip().endswith(("─", "-")) and after.lstrip().startswith(("─", "-"))
        if self.trace is not None and not boxed and self._is_amid_frames():
            self.trace.copies += 1
            return True
        self._open(line, _kind_of(f"{self._previous}\n{before}"), "rich" if boxed else "frames")
        assert self.trace is not None
        if rank:
            self.trace.rank = int(rank[1])
        self._ipython = not after.startswith(":") and not boxed
        self._grouped |= before.endswith("Exception Group ")
        self._box_heading = ""
        self._has_header = True
        if before.endswith(("traceback: ", "traceback : ")):
            self.trace.quoted = True
            self._learn_margin(line, "  traceback")
        elif not self._ipython:
            self._learn_margin(line, "Traceback (most")
        return True

    def _is_amid_frames(self) -> bool:
        return self._state == "frames" and self._link is None and self._foreign_lines == 0

    def _ends_in_quotes(self) -> bool:
        return self._previous.rstrip().endswith('"""') and self._state == "message"

    def _in_frames(self, line: Line, text: str) -> bool:
        assert self.trace is not None
        part, after_frame = self.trace.parts[-1], self._after_frame
        self._after_frame = True
        if frame := parse_frame(text, ipython=self._ipython) or self._frame_behind_a_logger(line, text):
            part.add_frame(frame)
            return True
        if self._ipython and (pointed := _POINTED_CODE.match(text)):
            part.add_code(pointed[2], int(pointed[1]))
            return True
        if named := _exception_under_frames(text):
            return self._set_exception(line, named[1], named[2] or "")
        if text.startswith("  ") and "%|" not in text:
            if not self._ipython and after_frame:
                part.add_code(text)
            return True
        if not text:
            self._after_frame = after_frame
            return self._ipython
        return self._after_frames(line, text.lstrip(), after_frame)

    def _after_frames(self, line: Line, text: str, after_frame: bool) -> bool:
        """Take a line that is either an exception of an unusual name or another writer's."""
        # Stacks are printed for many reasons; only under a traceback's header is any capitalised word an exception.
        expected = (after_frame and self._has_header) or self._whole
        if expected and not line.stamped and (named := _ANY_EXCEPTION.match(text)):
            return self._set_exception(line, named[1], named[2] or "")
        self._foreign_lines += 1
        self._after_frame = after_frame and self._foreign_lines < 3
        if self._foreign_lines > _MOST_FOREIGN_LINES:
            self.finish()
        return False

    def _in_box(self, text: str) -> bool:
        assert self.trace is not None
        bare, part = text.strip(), self.trace.parts[-1]
        if bare.startswith(("╰", "└", "+--")):
            self._state = "frames"
            self._after_frame = True
        elif not bare.startswith(("│", "|")):
            self._foreign_lines += 1
            self._state = "frames" if self._foreign_lines > 20 else "rich"
            return False
        elif pointed := _POINTED_CODE.match(inside := bare.strip("│| ")):
            part.add_code(pointed[2].replace("│", " "))
        elif not inside or inside[0] in "╭╰" or re.match(r"\d+ ", inside):
            self._box_heading = ""
        else:
            self._box_heading = (self._box_heading + inside)[-1000:]  # rich wraps a long heading anywhere
            if frame := _RICH_FRAME.match(self._box_heading):
                part.add_frame(Location(frame["file"], int(frame["line"]), frame["function"]))
        return True

    def _in_fault(self, line: Line, text: str) -> bool:
        assert self.trace is not None
        part = self.trace.parts[-1]
        if "C stack trace" in text:  # from Python 3.14 on
            self._in_current_thread = False
        elif "(most recent call first)" in text:
            # A native thread has no stack here. Then the main thread's, which comes last, says where the job was.
            is_current = "Current thread" in text
            self._in_current_thread = is_current or not self._crashed_thread_seen
            self._crashed_thread_seen |= is_current
            if self._in_current_thread:
                part.innermost = part.location = None
                part.frames.clear()
        elif frame := parse_frame(text) or self._frame_behind_a_logger(line, text):
            if self._in_current_thread:  # innermost first
                part.innermost = part.innermost or frame
                part.frames = [frame, *part.frames[-_MOST_TEXT_LINES:]]
                part.location = part.location or (frame if is_users(frame) else None)
        elif text and not text.startswith((" ", "Python runtime state", "Extension modules")):
            self._foreign_lines += 1
            if self._foreign_lines > 20:
                self._state = "idle"
            return False
        return True

    def _set_exception(
        self, line: Line, kind: str, message: str, state: Literal["message", "fault"] = "message"
    ) -> bool:
        assert self.trace is not None
        part = self.trace.parts[-1]
        part.type, part.message, part.lines = kind, message[:8000], [line]
        self.trace.mark = self._mark()
        self._state = state
        return True

    def _outside(self, line: Line, text: str) -> bool:
        """Take a line that comes in an exception's message, or in no traceback at all."""
        part = self.trace.parts[-1] if self.trace is not None and self._state == "message" else None
        if self.trace is not None and "-- Process" in text and (spawned := _SPAWNED.search(text)):
            self.trace.spawned = int(spawned[1])
            self._link = "inner"
            return True
        if part is not None and (what := text.find("what():")) >= 0 and not part.message:
            return self._set_exception(line, part.type or "", text[what + 7 :].strip())
        if 'File "' in text and (frame := parse_frame(text) or self._frame_behind_a_logger(line, text)):
            return self._frame_without_header(line, text, frame, part)
        if self._exception_without_frames(line, text, part):
            return True
        return part is not None and self._extend_message(part, line, text)

    def _frame_without_header(self, line: Line, text: str, frame: Location, within: Part | None) -> bool:
        if self.trace is not None and _EMBEDS_FRAMES.search("\n".join(self.trace.text[-6:])):
            self._link = "inner"
        elif self._whole and within is not None:
            return self._extend_message(within, line, text)
        self._ipython = self._has_header = False
        self._open(line, "plain", "frames").add_frame(frame)
        self._learn_margin(line, '  File "')
        self._after_frame = True
        return True

    def _exception_without_frames(self, line: Line, text: str, within: Part | None) -> bool:
        if within is not None and _ANNOUNCES_ANOTHER.match(within.message) and (named := _announced_exception(text)):
            self._link = "inner"
            return self._open_exception(line, named)
        if "Error" not in text and "Exception" not in text and "Interrupt" not in text:
            return False
        named = _KNOWN_EXCEPTION.match(_undoubled(text.strip()))
        if not named or not self._starts_exception(named, within):
            return False
        if self._link is None and within is not None and text != text.strip():
            self._link = "inner"
        return self._open_exception(line, named)

    def _open_exception(self, line: Line, named: re.Match[str]) -> bool:
        margin = self._margin
        self._open(line, "plain", "message")
        self._margin = margin
        return self._set_exception(line, named[1], named[2] or "")

    def _starts_exception(self, named: re.Match[str], within: Part | None) -> bool:
        """Return whether a line that reads `SomeError: …`, with no frames above it, is an exception of its own."""
        if self._link is not None or (self._whole and self.trace is None):
            return True
        if named[1] in ("Error", "Exception") or named[1].startswith("Error") or (within is not None and self._whole):
            return False
        return bool(named[2]) or named[1].endswith(("Interrupt", "MemoryError"))

    def _extend_message(self, part: Part, line: Line, text: str) -> bool:
        if not text:
            if part.message.strip(" :\n") and not self._whole and not part.message.endswith(":"):
                self._state = "idle"
            return self._whole
        ends = line.stamped or text.startswith(_BANNERS) or any(kind.search(text) for _, kind in _KINDS[:3])
        if (not self._whole and (ends or parse_progress(text))) or len(part.lines) >= _MOST_MESSAGE_LINES:
            self._state = "idle"
            return False
        part.lines.append(line)
        part.message = f"{part.message}\n{text[:2000]}".lstrip("\n")
        return True


class TracebackReader:
    """Is fed a log's lines in order, and calls `done` with each traceback once it is complete."""

    def __init__(
        self, done: Callable[[Trace], None], mark: Callable[[], object] = lambda: None, *, whole: bool = False
    ) -> None:
        self._arguments = (done, mark, whole)
        self._writers: dict[tuple[object, ...], _Assembler] = {}

    def feed(self, line: Line) -> Literal["stack", "message"] | None:
        """Take in a line, and return which part of a traceback it is, if any."""
        key = line.writer.key
        if (assembler := self._writers.get(key)) is None:
            if len(self._writers) > 20_000:
                self.finish()
            assembler = self._writers[key] = _Assembler(*self._arguments)
        if not assembler.feed(line):
            return None
        message = assembler.trace.parts[-1].lines if assembler.trace else []
        return "message" if message and message[-1] is line else "stack"

    def finish(self) -> None:
        for assembler in self._writers.values():
            assembler.finish()
        self._writers.clear()


def parse_traceback(text: str) -> Trace | None:
    """Return the traceback in a text that holds one and nothing else."""
    traces: list[Trace] = []
    reader = TracebackReader(traces.append, whole=True)
    for number, row in enumerate(printable(text).split("\n"), 1):
        reader.feed(Line(number, row, row, Writer()))
    reader.finish()
    return traces[0] if traces else None
