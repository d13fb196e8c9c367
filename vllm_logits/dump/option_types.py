"""The types of a dump's options, in the manner of `request/fields.py`.

Each accepts a flag's text from the command line, and also the natural value in Python.
"""

import codecs
import io
import json
import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field, PlainValidator

from vllm_logits.checks import OptionError, check_names, is_integer, refuse
from vllm_logits.dump.readers.items import normal_name
from vllm_logits.head import Head
from vllm_logits.request.fields import expecting
from vllm_logits.scoring.backend import SAMPLING_OPTIONS

_SAMPLING_OPTIONS = (*SAMPLING_OPTIONS, "ignore_eos", "stop", "stop_token_ids")


def _texts(value: Any) -> list[str]:
    texts = list(value) if isinstance(value, list | tuple) else [value]
    return texts if all(isinstance(x, str) for x in texts) else refuse("", "a text", value)


def _exact_names(value: Any) -> list[str]:
    """Takes a list of names, or one text in which commas separate them."""
    names = value.split(",") if isinstance(value, str) else _texts(value)
    return [name.strip() for name in names] if value else []


def _names(value: Any) -> list[str]:
    return list(map(normal_name, _exact_names(value)))


def _encoding(name: Any) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), codecs.lookup(name or "utf-8").name)
    except (LookupError, TypeError):
        advice = "Give a name such as cp1252 or utf-16-le."
        raise OptionError("", f"{name} is unknown. {advice}") from None
    return name


def _json_object(value: Any) -> dict[str, Any]:
    try:
        parsed = json.loads(value if isinstance(value, str) else json.dumps(value))
    except (ValueError, TypeError) as error:
        advice = " Put single quotes around it, and double ones inside." * isinstance(value, str)
        raise OptionError("", f"is not JSON ({error}).{advice}") from None
    if not isinstance(parsed, dict):
        refuse("", 'a JSON object, such as {"name": "value"}', parsed)
    return parsed


def _sampling(value: Any) -> dict[str, Any]:
    check_names(sampling := _json_object(value), _SAMPLING_OPTIONS, "")
    for name in ("seed", "min_tokens"):
        if not is_integer(sampling.get(name, 0)):
            refuse(f".{name}", "an integer", sampling[name])
    return sampling


def _chat_template(file: Any) -> str:
    try:
        template = Path(file).read_text("utf-8-sig")
    except (OSError, TypeError, ValueError) as error:
        cause = f"needs a file of UTF-8, and {file} cannot be read: {error}"
        raise OptionError("", cause) from None
    if "messages" not in template:
        raise OptionError("", f"{file} is no chat template, since it does not use messages.")
    return template


def _head(value: Any) -> Head | Path:
    if isinstance(value, str | os.PathLike):
        return Path(value)
    return value if isinstance(value, Head) else refuse("", "a Head, or its file", value)


Name = Annotated[str, Field(strict=True), AfterValidator(normal_name), expecting("a text")]
Texts = Annotated[list[str], PlainValidator(_texts)]
Names = Annotated[list[str], PlainValidator(_names)]
ExactNames = Annotated[list[str], PlainValidator(_exact_names)]
Size = Annotated[float, Field(strict=True, gt=0), expecting("a number above 0")]
Encoding = Annotated[str, PlainValidator(_encoding)]
JsonObject = Annotated[dict[str, Any], PlainValidator(_json_object)]
Sampling = Annotated[dict[str, Any], PlainValidator(_sampling)]
ChatTemplate = Annotated[str, PlainValidator(_chat_template)]  # It is given as a file's path.
HeadOrFile = Annotated[Head | Path, PlainValidator(_head)]
