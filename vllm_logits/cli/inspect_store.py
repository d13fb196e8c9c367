"""`vllm-logits inspect`: describes a store, or shows one of its records."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from vllm_logits import display
from vllm_logits.cli import report
from vllm_logits.cli.terminal import fail, reporting
from vllm_logits.dump import summary
from vllm_logits.escaping import printable, quote
from vllm_logits.store import Record, Store, manifest, open_store
from vllm_logits.vocabulary import Vocabulary

_SHOWN_IDS = 3


def inspect(
    store: Annotated[Path, Argument(help="A folder that dump wrote.")],
    record_id: Annotated[str | None, Argument(metavar="[ID]", help="A record's id.")] = None,
    by: Annotated[
        Literal["logprob", "entropy", "rank"], Option(help="What a token's colour shows.")
    ] = "logprob",
) -> None:
    """Show a store's settings, size and warnings; or one record, with its targets coloured."""
    with reporting():
        records = open_store(store, partial=True)
        if record_id is None:
            return _print(_describe(records, store))
        try:
            record = records.get(record_id)
        except KeyError:
            fail(f"No record of {store} has the id {record_id!r}. {_first_ids(records)}")
        _show(records, record, by)


def _describe(store: Store, folder: Path) -> list[str]:
    stored = store.manifest
    state = "It is complete." if stored["complete"] else "The dump has not finished."
    first, *notes = summary.describe(folder, stored, stored.get("left_out", {}), state)
    facts = stored["settings"] | {"format_version": stored["format_version"]}
    facts["shards"] = len(stored["shards"])
    lines = [f"  {name}: {_text(value)}" for name, value in facts.items() if value is not None]
    return [first, *lines, *notes, _first_ids(store)]


def _show(store: Store, record: Record, by: str) -> None:
    rows, tokenizer = record.logits, _tokenizer(store)
    size = f"{len(record.token_ids):,} tokens, {len(rows):,} rows"
    size = size if record.sparse is None else f"{len(record.sparse.ids):,} terms"
    fields = (f"  {name}: {_text(value)}" for name, value in record.fields.items())
    _print([f"Record {record.id!r}: {size}", *fields, ""])
    if record.sparse is not None:
        name = str if tokenizer is None else Vocabulary(tokenizer).label
        terms = zip(*(array.tolist() for array in record.sparse), strict=True)
        return _print([f"{weight:6.2f}  {quote(name(token_id))}" for token_id, weight in terms])
    if tokenizer is None:
        return _print([f"The store has no {manifest.TOKENIZER}.", str(record.token_ids.tolist())])
    if rows.logsumexp is None and rows.hidden is not None and store.head is not None:
        rows = store.head.view(rows)
    tokens = list(map(display.Token, record.token_ids.tolist()))
    # Residuals alone give no scores. A row predicts the token after its position.
    for target in () if rows.logsumexp is None else display.predicted_tokens(rows):
        if target.id is not None:
            tokens[target.position + 1] = target
    report.console().print(display.ColouredText(tokens, tokenizer, by), soft_wrap=True)


def _tokenizer(store: Store) -> Any:
    try:
        from transformers import PreTrainedTokenizerFast
    except ImportError:
        fail("Showing a record needs transformers. Install it: pip install transformers.")

    if not (file := store.path / manifest.TOKENIZER).is_file():
        return None
    try:
        return PreTrainedTokenizerFast(tokenizer_file=str(file))
    except Exception as error:  # The tokenizers library raises nothing more specific.
        raise ValueError(f"{file} is damaged ({error}). Restore it from a copy.") from None


def _first_ids(store: Store) -> str:
    ids = [repr(store[index].id) for index in range(min(_SHOWN_IDS, len(store)))]
    return f"The first ids are {', '.join(ids)}." if ids else "It has no records yet."


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _print(lines: list[str]) -> None:
    print("\n".join(map(printable, lines)))
