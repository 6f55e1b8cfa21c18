"""Detect which columns hold the user, the item, the time and the rating."""

import re
from collections.abc import Mapping, Sequence
from itertools import product

from ...errors import SeqrecError
from .tables import SourceTable, format_option

RoleColumns = Mapping[str, str | None]  # role -> the column that the caller specified, or None

ROW_ORDER = "none"  # the `time_column` that selects row order
LIST_NAMES = "items itemids itemlist itemidlist itemseq itemsequence history sequence"

# A role's first group has priority over its second: next to `product_id`, `product` is a description.
_ROLE_NAMES = {
    "user": "userid uid reviewerid customerid visitorid clientid memberid accountid sessionid usersession"
    " | user username customer visitor session",
    "item": "itemid iid movieid productid articleid trackid songid bookid videoid businessid asin parentasin"
    f" | item movie product article track song sku isbn stockcode | aid clickarticleid {LIST_NAMES}",
    "time": "timestamp unixreviewtime unixtime unixtimestamp eventtimestamp timestampms"
    " | time ts date datetime eventtime eventdate timeframe createdat orderdate purchasedate invoicedate"
    " | clicktimestamp timestamps",
    "rating": "rating overall | stars starrating score",
    "feature": "category categories genre genres brand price tags description",  # used only to detect the header
    "kind": "",  # never detected: the caller must specify it
    "title": "title movietitle itemtitle producttitle | name itemname productname moviename",
}
_TIME_NAME = r"(?i:(?<![a-z])(date|(date)?time(stamp)?)(?![a-z])|[_ ](at|on)$)|Time|Date|At$"
_PART_NAME = r"(?i:(^|[_ .])(year|month|day|hour|minute|second|hourmin|ms|millis|dt|ts)$)|Hour$"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = (
    r"(\w{3,9},? )?(\d{1,4}[-/. ]\w{1,9}[-/.]\d{2,4}|\w{1,9} \w{1,9},? \d{4}|(19|20)\d\d[-/._年]\d\d?\D\d\d?日?"
    rf"|(\d\d?\.?[- ]{_MONTH}|{_MONTH}[- ]\d\d?)[-, ]+(\d\d){{1,2}})|(19|20)\d\d[01]\d[0-3]\d"
)
TIME_PATTERNS = {
    "day": rf"({_DATE})([T ]00?:00[0:.Z+]*)?",
    "clock": r"\d\d?:\d\d.*",
    "datetime": rf"({_DATE}|\w{{3}} {_MONTH} +\d\d?)([T ,:]+(at )?\d\d?:.*|T?[0-2]\d([0-5]\d){{2}}Z?)"
    r"|(9\d{8}|1\d{9})(\d{3})*(\.\d*)?|1\.\d+e\+(0?9|12|15|18)",
}


class MissingColumnError(SeqrecError):
    def __init__(self, message: str, role: str = "") -> None:
        super().__init__(message)
        self.role = role


class NoColumnsError(MissingColumnError):
    """An option needs a column, and the source is histories."""


def normalize_name(name: str) -> str:
    """Drop RecBole's `:type`, letter case, spaces and punctuation."""
    return re.sub(r":(token|float)(_seq)?$|[\W_]", "", name.strip().casefold())


def find_columns(names: Sequence[str], role: str, named: str | None) -> list[int]:
    """Return the indices of the columns that match `role`, or `named` if set. `ts` also matches `events.ts`."""
    if named is not None and named in names:
        return [index for index, name in enumerate(names) if name == named]
    groups = [group.split() for group in _ROLE_NAMES[role].split("|")] if named is None else [[normalize_name(named)]]
    for normalize, group in product((normalize_name, lambda name: normalize_name(name.rpartition(".")[2])), groups):
        if matches := [index for index, name in enumerate(names) if normalize(name) in group]:
            return matches
    return []


def count_matching_roles(names: Sequence[str], requested: RoleColumns) -> int:
    """Count the roles that a row would fill if it were the header."""
    named = {role: normalize_name(name) if name and not name.isdigit() else "" for role, name in requested.items()}
    normalized = set(map(normalize_name, names))
    return sum(not normalized.isdisjoint(f"{_ROLE_NAMES[role]} {name}".split()) for role, name in named.items())


def choose_columns(table: SourceTable, samples: list[tuple[str, list[str]]], requested: RoleColumns) -> dict[str, int]:
    """Return each role's index in `samples`. A time in several columns has the roles `time`, `time 2`, ..."""
    names = [name for name, _ in samples]
    requested = dict(requested)
    chosen = dict[str, int]()
    if (time := requested.get("time")) and time not in names:
        requested |= {f"time {n}".removesuffix(" 1"): part.strip() for n, part in enumerate(time.split(","), 1)}
    # Specified columns are assigned first, so that they are not detected for another role.
    for role, named in sorted(requested.items(), key=lambda entry: entry[1] is None):
        if role == "time" and named in (None, ROW_ORDER):
            continue
        matches = find_columns(names, role, named)
        if not matches and not named and role == "item" and "user" not in requested:  # a log's `id` is the event's
            matches = find_columns(names, role, "id")
        # The event type may share a column with the rating.
        assigned = [index for other, index in chosen.items() if "kind" not in (role, other)]
        if not (unassigned := [index for index in matches if index not in assigned]):
            problem = f"{named!r} is named twice" if matches else f"there is no column {named!r}"
            problem = problem if named else f"no {role} column was recognised"
            message = _format_column_error(table, names, role.split()[0], [], problem)
            raise SeqrecError(message) if matches else MissingColumnError(message, role.split()[0])
        if len(unassigned) > 1:
            raise SeqrecError(_format_column_error(table, names, role.split()[0], unassigned))
        chosen[role] = unassigned[0]
    if requested.get("time", ROW_ORDER) is None:
        types = {i: classify_time_values(*sample) for i, sample in enumerate(samples) if i not in chosen.values()}
        matches, alternatives = _find_time_columns(names, types)
        if alternatives:
            raise SeqrecError(_format_column_error(table, names, "time", sorted({*matches, *alternatives})))
        chosen |= zip(["time", "time 2"], matches, strict=False)
    # RecBole puts the events before a row's `item_id` in `item_id_list`.
    lists = {role: find_columns(names, role, normalize_name(names[index]) + "list") for role, index in chosen.items()}
    if requested["item"] is None and lists["item"]:
        chosen |= {f"earlier {role}": matches[0] for role, matches in lists.items() if matches}
    return chosen


def _format_column_error(table: SourceTable, names: list[str], role: str, matches: list[int], problem: str = "") -> str:
    labels = [repr(name[:40]) for name in names]
    problem = problem or f"{' or '.join(labels[index] for index in matches[:9])} may hold the {role}"
    hint = " List several with commas, coarsest first, or pass none for row order." if role == "time" else table.hint
    remedy = f"Name one with {format_option(f'{role}_column')}.{hint}"
    remedy = remedy if len({names[index] for index in matches}) == len(matches) else "Rename one."
    return f"{table.origin}: {problem}. The columns are {', '.join(labels[:40])}. {remedy}"


def _find_time_columns(names: list[str], types: dict[int, str]) -> tuple[list[int], list[int]]:
    """Return the time columns, and the other time-like columns that could refine their order."""
    matches = [index for index in find_columns(names, "time", None) if index in types]
    time_names = {index: normalize_name(names[index]) for index in types if types[index]}
    stems = {index: re.sub("date|time(stamp)?|day$|^ts$|ms$", "", name) for index, name in time_names.items()}
    for day in (index for index in stems if types[index] == "day"):
        finer = [index for index in stems if types[index] in ("clock", "datetime") and stems[index] in ("", stems[day])]
        if len(finer) == 1 and matches and set(matches) <= {day, *finer}:
            return finer if types[finer[0]] == "datetime" else [day, *finer], []
    others = [index for index, name in time_names.items() if index not in matches and not name.endswith("list")]
    if matches and types[matches[0]] == "day":
        others = [i for i in others if types[i] != "day" and not time_names[i].endswith(("year", "month", "day"))]
    elif matches and types[matches[0]] == "datetime":
        others = [index for index in others if time_names[index] in ("second", "ms", "millis", "timems")]
    return matches, others + matches[1:]


def classify_time_values(name: str, sample: list[str]) -> str:
    """Return the `TIME_PATTERNS` key of most values; else "part" if `name` suggests a time; else an empty string."""
    values = [value.strip()[:60] for value in sample if value]
    if re.search(r"((?i:(^|[_ .])id)|I[dD])($|:)", name) and all(re.fullmatch(r"[\d.e+]+", value) for value in values):
        values = []  # numeric ids can look like Unix times
    for time_type, pattern in TIME_PATTERNS.items():
        if 2 * sum(map(bool, map(re.compile(pattern).fullmatch, values))) > len(values):
            is_midnight = all(value[:10].isdecimal() and int(value[:10]) % 3600 == 0 for value in values)
            return "day" if is_midnight else time_type
    return "part" if re.search(f"{_TIME_NAME}|{_PART_NAME}", name.partition(":")[0]) else ""
