"""Loads, checks and matches the rules. docs/rules.md describes the format."""

import re
import string
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from trainsitter import config
from trainsitter.diagnosis.data_cache import compile_once, parse_once
from trainsitter.model.causes import CAUSES, Retry
from trainsitter.model.errors import TrainsitterError

BUILT_IN = Path(__file__).with_name("rules")

Role = Literal["noise", "cause", "symptom", "hint", "echo", "wrapper", "exit", "fact", "start", "done"]
_NAMING_A_CAUSE: tuple[Role, ...] = ("cause", "symptom", "hint", "echo")
_PRECEDENCE: tuple[Role, ...] = ("noise", "cause", "symptom", "echo", "hint", "wrapper")
_REACH = 2000
_USER_PRIORITY = 100

# These are no rules, but a log's excerpts must include them: any exception, and the first loss that was not a number.
_LANDMARKS = (
    *("Traceback (most recent call last)", "Error: ", "Exception: ", "Fatal Python error", "terminate called after"),
    *("loss nan", "loss=nan", "loss: nan", "loss = nan", "loss': nan", "loss': 'nan", 'loss": NaN', "Loss: nan"),
)


class Rule(msgspec.Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    id: str
    match: str | list[str]
    role: Role = "cause"
    cause: str | None = None
    regex: str | None = None
    unless: str | None = None
    within: Literal["exception"] | None = None
    frames: str | None = None
    priority: int = 0
    fatal: bool = False
    warning: bool = False
    needs_no_peer: bool = False
    summary: str | None = None
    advice: str | None = None
    retry: Retry | None = None
    source: str | None = None
    sample: str | list[str] = []
    near_miss: str | list[str] = []


class Match(NamedTuple):
    rule: Rule
    literal: str
    values: dict[str, str]

    def fill(self, template: str | None) -> str | None:
        """Return the filled template, or None if it needs a value that this text did not have."""
        try:
            return template and template.format_map({key: value[:200] for key, value in self.values.items()})
        except KeyError:
            return None

    def number(self, name: str) -> int | None:
        text = self.values.get(name, "")
        return int(text) if re.fullmatch(r"-?[0-9]{1,18}", text) else None


def listed(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value


def apply(rule: Rule, literal: str, text: str) -> Match | None:
    """Test a rule on a text that holds its literal."""
    at = text.find(literal)
    near = text[max(0, at - _REACH) : at + _REACH]
    if rule.unless and re.search(rule.unless, near):
        return None
    if not rule.regex:
        return Match(rule, literal, {})
    if not (found := re.search(rule.regex, near)):
        return None
    # A name may serve in several alternatives of one pattern as rank, rank__2 and so on.
    return Match(rule, literal, {name.partition("__")[0]: value for name, value in found.groupdict().items() if value})


def strongest(matches: Sequence[Match]) -> Match | None:
    """Return the match whose rule decides what a text means."""
    judging = [match for match in matches if match.rule.role in _PRECEDENCE]
    return max(judging, key=lambda m: (m.rule.priority, -_PRECEDENCE.index(m.rule.role), len(m.literal)), default=None)


class Rulebook:
    def __init__(self, rules: list[Rule]) -> None:
        self.rules = rules
        by_literal: dict[str, list[Rule]] = {landmark: [] for landmark in _LANDMARKS}
        for rule in rules:
            for literal in listed(rule.match):
                by_literal.setdefault(literal, []).append(rule)
        self._by_index = list(by_literal.items())
        self.literals = compile_once(list(by_literal))

    def matches(self, text: str, traceback: str | None = None) -> list[Match]:
        """Return every match in the text. `traceback` is given if the text is an exception's message."""
        found = []
        for index in dict.fromkeys(index for index, _ in self.literals.find(text.encode(errors="replace"))):
            literal, rules = self._by_index[index]
            for rule in rules:
                if traceback is None and (rule.within or rule.frames):
                    continue
                if (match := apply(rule, literal, text)) and re.search(rule.frames or "", traceback or ""):
                    found.append(match)
        return found


def _check_templates(rule: Rule) -> None:
    for key, pattern in (("frames", rule.frames), ("unless", rule.unless), ("regex", rule.regex)):
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"`{key}` is not a regular expression: {error}") from None
    groups = {name.partition("__")[0] for name in re.compile(rule.regex or "").groupindex}
    for template in (rule.summary, rule.advice):
        for _, name, spec, conversion in string.Formatter().parse(template or ""):
            if name is not None and (name not in groups or spec or conversion):
                raise ValueError(f"{{{name}}} is not a named group of `regex`; write a brace as {{{{")


def _check_samples(rule: Rule) -> None:
    for samples, should_match in ((rule.sample, True), (rule.near_miss, False)):
        for text in listed(samples):
            if any(literal in text and apply(rule, literal, text) for literal in listed(rule.match)) != should_match:
                raise ValueError(f"it {'misses its sample' if should_match else 'matches its near miss'} {text[:80]!r}")


def check(rule: Rule) -> None:
    """Raise a ValueError that says what is wrong with the rule, if anything is."""
    literals = listed(rule.match)
    if not literals or any(len(literal) < 3 or "\n" in literal or "\0" in literal for literal in literals):
        raise ValueError("`match` needs plain text of three characters or more, on one line")
    if rule.role in _NAMING_A_CAUSE and rule.cause is None:
        raise ValueError("`cause` is missing")
    choices = [cause for cause in CAUSES if cause != "none"]
    if rule.cause is not None and rule.cause not in choices:
        hint = config.did_you_mean(rule.cause, choices) or f"; use {', '.join(choices)}"
        raise ValueError(f"unknown cause {rule.cause!r}{hint}")
    _check_templates(rule)
    _check_samples(rule)


def read_rules(path: Path, *, checked: bool = True) -> list[Rule]:
    document = config.read_toml(path)
    if document.keys() != {"rule"} or not isinstance(document["rule"], list):
        raise TrainsitterError(f"{path} must hold [[rule]] tables and nothing else")
    rules: dict[str, Rule] = {}
    for position, table in enumerate(document["rule"], 1):
        try:
            rule = msgspec.convert(table, Rule)
            if rule.id in rules:
                raise ValueError("another rule has this id")
            if checked:
                check(rule)
        except (msgspec.ValidationError, ValueError) as error:
            name = table.get("id") if isinstance(table, dict) else None
            unknown = re.search(r"unknown field `(.*)`", str(error))
            hint = config.did_you_mean(unknown[1], list(Rule.__struct_fields__)) if unknown else ""
            raise TrainsitterError(f"{path}: rule {name or position!r}: {error}{hint}") from None
        rules[rule.id] = rule
    return list(rules.values())


def _built_in(cached: bool) -> list[Rule]:
    files = sorted(BUILT_IN.glob("*.toml"))

    def parse() -> list[Rule]:
        return [rule for path in files for rule in read_rules(path, checked=False)]

    return parse_once("rules", files, list[Rule], parse) if cached else parse()


def _combine(built_in: list[Rule], own: list[Rule]) -> Rulebook:
    """The user's rules outrank the built-in ones, and replace those of the same id."""
    raised = [msgspec.structs.replace(rule, priority=rule.priority + _USER_PRIORITY) for rule in own]
    return Rulebook(list({rule.id: rule for rule in built_in + raised}.values()))


as_first_read = cache(read_rules)


def load_for_a_run(own_files: Sequence[Path]) -> Rulebook:
    """Load the rules as they were first read, because weeks later the user's files may be half edited or gone."""
    own = []
    for path in own_files:
        with suppress(TrainsitterError):
            own += as_first_read(path)
    return _combine(_built_in(cached=True), own)


def load(own_files: Sequence[Path] = (), *, cached: bool = True) -> Rulebook:
    return _combine(_built_in(cached), [rule for path in own_files for rule in read_rules(path)])
