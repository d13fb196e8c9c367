"""Finds the fields that --keep carries along with a record."""

import itertools
from collections.abc import Iterable
from typing import Any

from vllm_logits.dump.readers.items import BadRecord, InputError, Item, as_json_types, normal_name

_RECORDS_TO_SEARCH = 10_000


def read(value: Any, names: list[str]) -> dict[str, Any]:
    """Returns the fields as JSON's types. One that the record lacks is None, as in Parquet."""
    if not (names and isinstance(value, dict)):
        return dict.fromkeys(names)
    fields = {normal_name(name): field for name, field in value.items()}
    try:
        return as_json_types({x: value.get(x, fields.get(normal_name(x))) for x in names})
    except TypeError as error:
        raise BadRecord(f"a field that --keep names cannot be stored as JSON ({error})") from None


def check_present(items: Iterable[Item], names: list[str]) -> None:
    """Refuses a name that no record has, such as a misspelt one. It reads only as far as needed."""
    missing, records = names, itertools.islice(items, _RECORDS_TO_SEARCH)
    while missing:
        if (item := next(records, None)) is None:
            raise InputError(
                f"--keep names {missing[0]!r}, which none of the first {_RECORDS_TO_SEARCH:,} "
                "records has. Correct the name, or give the first record that field as null."
            )
        present = set(map(normal_name, item.value)) if isinstance(item.value, dict) else ()
        missing = [name for name in missing if normal_name(name) not in present]
