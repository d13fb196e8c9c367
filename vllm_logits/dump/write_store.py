"""The public function `write_store`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_logits.checks import OptionError, refuse
from vllm_logits.client import Client
from vllm_logits.client.backend import ServerBackend
from vllm_logits.dump import job, model_info
from vllm_logits.dump.progress import Progress
from vllm_logits.dump.readers import open_corpus
from vllm_logits.dump.records import layouts
from vllm_logits.dump.task import read_task
from vllm_logits.dump.writer import Writer
from vllm_logits.files import FilePath
from vllm_logits.store import Store, open_store

if TYPE_CHECKING:
    from vllm import LLM

_FLAGS_ARE_KEYWORDS = (
    "write_store takes the flags of `vllm-logits dump` as keywords: --truncate is truncate=True, "
    'and --on-error skip is on_error="skip".'
)


def write_store(
    model: "LLM | Client",
    data: Any,
    path: FilePath,
    *,
    tokenizer: FilePath | None = None,
    **options: Any,
) -> Store:
    """Scores a corpus into a store, as `vllm-logits dump` does, and returns the open store.

    If it is interrupted, the same call resumes. Progress and warnings go to standard error.

    Args:
        model: A `vllm.LLM`, or a `Client` of a server.
        data: One path or several, a `datasets.Dataset`, or a sequence of records.
        path: The store's folder.
        tokenizer: With a `Client`, the name or the folder of the model's tokenizer and
            configuration. By default they come from where the server has loaded its model.
        **options: The flags of `dump` as keywords, such as `top_k=64` or `assistant_only=True`.

    Raises:
        ValueError: An option or a record is wrong, or the folder holds a different dump.
        ServerError: The server has failed for too long.
        RuntimeError: The engine has failed, or the server's model has changed during the run.
    """
    if not isinstance(model, Client):
        if not hasattr(model, "llm_engine"):
            refuse("model", "a vllm.LLM or a vllm_logits.Client", model)
        if tokenizer is not None:
            raise OptionError("tokenizer", "is only for a Client. An LLM has its own.")
    try:
        task, progress = read_task(options), Progress(sys.stderr)
        corpus = open_corpus(data, layouts.reading(task), Path(path))
        with Writer(Path(path)) as writer:
            if isinstance(model, Client):
                info = model_info.of_client(ServerBackend(model, say=progress.say), tokenizer)
            else:
                info = model_info.of_llm(model, task)
            for line in job.dump(writer, corpus, task, info, progress):
                progress.say(line)
    except ValueError as error:
        if "--" in str(error):
            error.add_note(_FLAGS_ARE_KEYWORDS)
        raise
    return open_store(path)
