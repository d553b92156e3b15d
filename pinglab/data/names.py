"""The conventional names of columns, arrays and splits, and how names are compared."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from pinglab.data.options import ReadOptions, TimeUnit, format_list, format_option
from pinglab.errors import InputError

_TIME_UNITS: dict[TimeUnit, str] = {
    "s": "s|secs?|seconds?",
    "ms": "ms|msecs?|milliseconds?",
    "us": "[uμ]s|usecs?|microseconds?",
}
TIME_UNIT_PATTERN = "|".join(_TIME_UNITS.values())
_ID_SUFFIX = "s?( ?(ids?|index|idx|num|number|no|nr))?"
# Each role's primary names, then secondary names that apply only if no primary name is present.
_PATTERNS = {
    "label": ("labels?|class(es)?|targets?", "y"),
    "intensities": ("intensities|images?", "x|data|features"),
    "time": (rf"((spike|event) ?)?(times?|timestamps?|t)( (in )?({TIME_UNIT_PATTERN}))*",),
    "channel": (f"(channel|neuron|cell|unit|sender|gid){_ID_SUFFIX}|node ?ids?", "i"),
    "presentation": (f"(presentation|sample|trial){_ID_SUFFIX}", f"id{_ID_SUFFIX}"),
    "trial": (f"(presentation|trial){_ID_SUFFIX}",),
    "row_number": (rf"index|level 0|unnamed \d+|row{_ID_SUFFIX}",),
    "notes": ("(.* )?(notes?|comments?|remarks?|descriptions?|annotations?)( .*)?",),
}
OPTION_BY_ROLE = {
    "label": "label_column",
    "time": "time_column",
    "channel": "channel_column",
    "presentation": "presentation_columns",
}
_SPLIT_BY_WORD = {
    **dict.fromkeys(["train", "training"], "training"),
    **dict.fromkeys(["val", "valid", "validation"], "validation"),
    "test": "test",
}


@lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """Remove case and punctuation, so that "Time (ms)" equals "time_ms"."""
    return " ".join(re.findall(r"[^\W_]+", name.casefold()))


def parse_split_name(name: str) -> tuple[str | None, str]:
    """Return the split that a name such as shd_train or x_test mentions, and the other words."""
    words = normalize_name(name).split()
    split = next((_SPLIT_BY_WORD[word] for word in reversed(words) if word in _SPLIT_BY_WORD), None)
    return split, " ".join(word for word in words if word not in _SPLIT_BY_WORD)


def has_role(name: str, role: str) -> bool:
    """Whether `name` is a primary name of `role`."""
    return re.fullmatch(_PATTERNS[role][0], normalize_name(name)) is not None


def find_candidates(role: str, names: Sequence[str]) -> list[int]:
    """Return the indices of the primary names of `role`, or else of its secondary names."""
    for pattern in map(re.compile, _PATTERNS[role]):
        matches = [pattern.fullmatch(normalize_name(name)) for name in names]
        if any(matches):
            return [index for index, match in enumerate(matches) if match]
    return []


def find_name(requested: str, names: Sequence[str]) -> int | None:
    """Return the index of `requested`: an exact match, or else a normalized one."""
    indices = [index for index, name in enumerate(names) if name == requested]
    if not indices and (key := normalize_name(requested)):
        indices = [index for index, name in enumerate(names) if normalize_name(name) == key]
    if len(indices) > 1:
        raise InputError(f"{len(indices)} columns are called {requested!r}; make the names unique")
    return indices[0] if indices else None


def require_unambiguous(role: str, names: Sequence[str]) -> None:
    if len(names) > 1:
        hint = (
            f"choose one with {format_option(OPTION_BY_ROLE[role], names[0])}"
            if role in OPTION_BY_ROLE
            else f"exclude the others with {format_option('ignore_columns', ','.join(names[1:]))}"
        )
        raise InputError(f"{format_list(map(repr, names))} could each be the {role}; {hint}")


def resolve_time_unit(name: str, options: ReadOptions) -> TimeUnit:
    """Return the unit in the time column's `name`, or else `options.time_unit`."""
    words = normalize_name(name)
    units = [unit for unit, pattern in _TIME_UNITS.items() if re.search(rf"\b({pattern})\b", words)]
    if len(units) > 1:
        raise InputError(f"{name!r} has two units; keep one")
    if not units and not options.time_unit:
        raise InputError(
            f"{name!r} has no unit; call it time_s, time_ms or time_us, or give one of those "
            f"units, as in {format_option('time_unit', 'ms')}"
        )
    if units and options.time_unit not in (None, units[0]):
        raise InputError(f"time_unit = {options.time_unit!r} contradicts {name!r}; change one")
    return options.time_unit or units[0]


def match_channels(names: Sequence[str], expected_names: Sequence[str]) -> list[int]:
    """Return the index in `names` of each of `expected_names`. They must match one to one."""
    # The strictest comparison that matches is used, so that "a" and "A" may be two channels.
    for get_key in (str, str.casefold, normalize_name):
        keys, expected_keys = [*map(get_key, names)], [*map(get_key, expected_names)]
        index_by_key = {key: index for index, key in enumerate(keys)}
        if len(index_by_key) == len(keys) and sorted(keys) == sorted(expected_keys):
            return [index_by_key[key] for key in expected_keys]
    counts, expected_counts = Counter(keys), Counter(expected_keys)
    problems = {
        "missing": [name for name in expected_names if not counts[normalize_name(name)]],
        "unexpected": [name for name in names if not expected_counts[normalize_name(name)]],
        "repeated": [key for key, count in (counts | expected_counts).items() if count > 1],
    }
    summary = "; ".join(
        f"{problem}: {format_list(map(repr, keys))}" for problem, keys in problems.items() if keys
    )
    raise InputError(
        f"its channel columns do not match the training split's channel_names ({summary}); "
        "rename them, list the unexpected ones in ignore_columns, or match by position with "
        f"{format_option('channel_names', 'none')}"
    )
