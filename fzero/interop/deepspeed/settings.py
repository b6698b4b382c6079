"""A config's values, with an account of each: a key counts as honoured only once something has read it."""

import contextlib
import dataclasses
import difflib
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fzero.interop.deepspeed import kinds
from fzero.interop.deepspeed.auto import CONSTANTS, DEFAULTING, FILLS, Auto, Missing
from fzero.interop.deepspeed.keys import ALIASES, BLOCKS, KEYS, OLD_FLAGS, Fate

_DEEPSPEEDS_DEFAULT = object()


@dataclasses.dataclass
class Entry:
    """A row of the report."""

    spelling: str
    value: Any
    shown: str
    fate: Fate = Fate.NO_EFFECT
    note: str = "the other settings do not use it"


class Settings:
    """A config's values by dotted key, with the report's entries and the problems found so far.

    Reading never raises. It notes a problem and gives the default, so that one error can list them all.
    """

    def __init__(self, config: Mapping[Any, Any], auto: Auto) -> None:
        self.entries: dict[str, Entry] = {}
        self.problems: dict[str, str] = {}
        self.overruled: dict[str, Any] = {}  # the values that were used where `auto` has another
        self._auto = auto
        self._add_block(config, "", "")
        if config and not any(name in known for name in config for known in (KEYS, BLOCKS, ALIASES)):
            self.refuse(str(next(iter(config))), "is not a key of DeepSpeed's, and nor is any other at the top level")
        for name, entry in list(self.entries.items()):
            if (key := KEYS.get(name)) is not None and key.fate is Fate.REFUSED:
                value = self.get(name)
                if value is not None and value not in key.harmless:
                    self.refuse(name, f"is {entry.shown}, which is not supported: {key.note}")
                self.ignore(name, "with this value it changes nothing")

    def get(self, name: str, default: Any = _DEEPSPEEDS_DEFAULT) -> Any:
        """The value of a key, which is now honoured."""
        value = self._read(name, default)
        other = None if self.is_auto(name) else self._offered(name)
        if other not in (None, value):
            self.overruled[name] = value
            entry = self.entries.setdefault(name, Entry(name, None, f"default: {_show(value)}", Fate.HONOURED))
            entry.note = f"{KEYS[name].note}; auto= has {_show(other)}, which is not used"
        return value

    def switch_on_from_auto(self, name: str) -> bool:
        """Turn on a precision that the config is silent on and `auto` has, as Accelerate does. Says if it did."""
        if (name in self.entries and self.entries[name].value is not None) or not self._offered(name):
            return False
        self.entries[name] = Entry(name, "auto", "")
        self.overruled.pop(name, None)
        return bool(self.get(name))

    def _offered(self, name: str) -> Any:
        """What `auto` has for a key, or None."""
        with contextlib.suppress(Missing, kinds.Expected):
            if name in FILLS and (kind := KEYS[name].kind) is not None:
                return kind(FILLS[name](self._auto))
        return None

    def _read(self, name: str, default: Any) -> Any:
        key = KEYS[name]
        default = key.default if default is _DEEPSPEEDS_DEFAULT else default
        if (entry := self.entries.get(name)) is None:
            if default:  # worth a row, since fzero's own may differ
                self.entries[name] = Entry(name, None, f"default: {_show(default)}", Fate.HONOURED, key.note)
            return default
        entry.fate, entry.note = Fate.HONOURED, key.note
        value = entry.value
        try:
            if self.is_auto(name):
                value = self._filled(name)
            if value is None:
                value = default
            elif key.kind is not None:
                value = key.kind(value)
        except kinds.Expected as wanted:
            source = " from auto" if self.is_auto(name) else ""
            self.refuse(name, f"must be {wanted}, not {_show(value)}{source}")
            return default
        if self.is_auto(name):
            entry.shown = f"auto: {_show(value)}"
        return value

    def require(self, name: str, reason: str) -> Any:
        """The value of a key that has no default, or 1 after noting that it is missing."""
        if (value := self.get(name)) is None:
            self.refuse(name, f"is missing, and {reason} needs it")
            return 1
        return value

    def is_auto(self, name: str) -> bool:
        value = self.entries[name].value if name in self.entries else None
        return isinstance(value, str) and kinds.word(value) == "auto"

    def within(self, block: str) -> list[str]:
        return [name for name in self.entries if name.startswith(f"{block}.")]

    def ignore(self, name: str, note: str) -> None:
        """Report a key as having no effect, for the reason in `note`, if it has an entry."""
        if name in self.entries:
            self.entries[name].fate, self.entries[name].note = Fate.NO_EFFECT, note

    def refuse(self, name: str, complaint: str) -> None:
        """Note a problem with a key. Only its first counts, since the others follow from it."""
        self.problems.setdefault(name, f"{self.entries[name].spelling if name in self.entries else name} {complaint}")

    def refuse_unread(self, block: str, reader: str) -> None:
        """Refuse each key of `block` that nothing has read or ignored, as not a parameter of `reader`."""
        for name in self.within(block):
            if self.entries[name].note == Entry.note:
                self.refuse(name, f"is not a parameter of {reader}")

    def excuse(self, block: str) -> None:
        """Drop the problems inside a block that is refused as a whole."""
        self.problems = {name: text for name, text in self.problems.items() if not name.startswith(f"{block}.")}

    def derive(self, name: str, value: Any) -> None:
        """Give an "auto" the value that follows from other keys."""
        if self.is_auto(name):
            self.entries[name].shown = f"auto: {_show(value)}"
            self.problems.pop(name, None)

    def _filled(self, name: str) -> Any:
        """The value of a key that is "auto", or None for its default."""
        if name in CONSTANTS:
            return CONSTANTS[name]
        if name in FILLS:
            try:
                return FILLS[name](self._auto)
            except Missing as missing:
                self.refuse(name, f'is "auto", and auto= has no {missing}')
        elif not name.startswith(DEFAULTING):
            self.refuse(name, 'is "auto", which no argument of the Trainer fills: write a value')
        return None

    def _add_block(self, block: Mapping[Any, Any], prefix: str, spelt: str) -> None:
        """Enter a block's keys. `prefix` is its canonical path, and `spelt` its path as the config spells it."""
        for field, value in block.items():
            part = repr(field) if "." in str(field) else field  # it must not pass for a key in a block
            name, spelling = ALIASES.get(f"{prefix}{part}", f"{prefix}{part}"), f"{spelt}{part}"
            if name in BLOCKS and isinstance(value, Mapping):
                self._add_block(value, f"{name}.", f"{spelling}.")
            elif name not in KEYS and name not in BLOCKS and name not in OLD_FLAGS:
                self._add_unknown(name, spelling, value)
            elif value is None:
                self._add_no_effect(spelling, value, "null leaves the default")
            elif name in OLD_FLAGS:
                self._add_old_flag(name, spelling, value)
            elif name in BLOCKS:
                self.refuse(spelling, f"must be a block of keys, not {_show(value)}")
            elif KEYS[name].fate is Fate.NO_EFFECT:
                self._add_no_effect(spelling, value, KEYS[name].note)
            else:
                self._add(name, Entry(spelling, value, _show(value)))

    def _add(self, name: str, entry: Entry) -> None:
        if self.entries.setdefault(name, entry) is not entry:
            self.refuse(name, f"and {entry.spelling} are the same setting: keep one")

    def _add_no_effect(self, spelling: str, value: Any, note: str) -> None:
        for name, leaf in _leaves(spelling, value):
            self.entries[f" {name}"] = Entry(name, leaf, _show(leaf), note=note)  # under a name that nothing reads

    def _add_old_flag(self, name: str, spelling: str, value: Any) -> None:
        successor, values = OLD_FLAGS[name]
        with contextlib.suppress(kinds.Expected):
            return self._add(successor, Entry(spelling, values[kinds.flag(value)], _show(value)))
        self.refuse(spelling, f"must be true or false, not {_show(value)}; or set {successor}")

    def _add_unknown(self, name: str, spelling: str, value: Any) -> None:
        if nearest := _nearest(name):
            self.refuse(spelling, f"is not a key of DeepSpeed's. Did you mean {nearest}?")
        elif "." in name:
            self.refuse(spelling, "is not a key of DeepSpeed's")
        else:  # other tools keep their own settings at the top level
            far = closest(name, [each for each in KEYS if each.count(".") <= 1], 0.5)
            guess = f". Did you mean {far}?" if far else ""
            self._add_no_effect(spelling, value, f"it is not a key of DeepSpeed's, which ignores it too{guess}")


def closest(word: str, candidates: Iterable[str], cutoff: float = 0.8) -> str | None:
    """The candidate that is spelt most like `word`, in any case, if one is near enough."""
    by_lower = {candidate.lower(): candidate for candidate in candidates}
    matches = difflib.get_close_matches(word.lower(), by_lower, 1, cutoff)
    return by_lower[matches[0]] if matches else None


def _nearest(name: str) -> str | None:
    """A key of the same block with a like name, or else one of that name in another block."""
    block, _, field = name.rpartition(".")
    known = [each.rpartition(".") for each in (*KEYS, *BLOCKS, *ALIASES, *OLD_FLAGS) if each]
    siblings = {own: f"{parent}{dot}{own}" for parent, dot, own in known if parent == block}
    namesakes = [f"{parent}{dot}{own}" for parent, dot, own in known if own == field]
    # Inside a block the key is refused in any case, so a far guess costs nothing.
    guess = closest(field, siblings, 0.75) or (None if namesakes else closest(field, siblings, 0.5 if block else 0.75))
    if guess:
        return siblings[guess]
    return " or ".join(namesakes) or None


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping) and value:
        for field, child in value.items():
            yield from _leaves(f"{name}.{field}", child)
    else:
        yield name, value


def _show(value: Any) -> str:
    text = json.dumps(value, default=str, skipkeys=True, ensure_ascii=False)
    return text if len(text) <= 40 else f"{text[:37]}..."
