"""Holds all the rows of one sequence in the front end, and puts them on its outputs."""

from typing import Any

from vllm_logits.arrays import AGGREGATES
from vllm_logits.outputs import GENERATED
from vllm_logits.plugin import legacy
from vllm_logits.plugin.errors import failure
from vllm_logits.plugin.frontend.row_buffer import RowBuffer
from vllm_logits.plugin.ipc.packet import PacketHeader, WeightIds
from vllm_logits.request.columns import columns
from vllm_logits.request.spec import Spec


class SequenceRows:
    """All the rows of one sequence. With n > 1, all choices share the first one's prompt rows.

    Attributes:
        is_raw: Whether the rows are for an unstreamed HTTP reply, which needs bytes, not tensors.
    """

    def __init__(self, spec: Spec, is_delta: bool, sibling: "SequenceRows | None") -> None:
        self.is_delta, self.is_raw = is_delta, spec.destination == "reply"
        prompt = spec.parts.get("prompt")
        # A prompt with an aggregate, such as `pooled`, is sent whole rather than step by step.
        streams = spec.destination == "stream" and not (
            prompt and AGGREGATES.keys() & columns(prompt.view.wanted, prompt.head)
        )
        self.parts = {
            name: RowBuffer(part, streams if name == "prompt" else is_delta and name in GENERATED)
            for name, part in spec.parts.items()
        }
        self.prompt: _PromptRows = (
            sibling.prompt if sibling else _PromptRows(spec, self.parts, streams)
        )
        self._spec = spec
        self._weights: WeightIds | None = None

    def buffer_for(self, header: PacketHeader) -> RowBuffer:
        """Returns the place for a packet's rows. All hidden states must belong to one LM head."""
        if header.weights is not None and self._spec.parts[header.part].view.has_states:
            if self._weights not in (None, header.weights):
                raise ValueError(
                    "the head's weights changed while its hidden states were collected"
                )
            self._weights = header.weights
        return self.parts[header.part]

    def attach_generated(self, completion: Any) -> str | None:
        """Attaches a row for each token. Returns a failure message if they do not match."""
        # vLLM's list would go on growing after this output is handed over.
        tokens = completion.token_ids = list(completion.token_ids)
        for part, name in GENERATED.items():
            if (rows := self.parts.get(part)) is not None:
                if not rows.begins_with(tokens):
                    return missing_rows(part)
                read = rows.take if self.is_delta else rows.read_raw if self.is_raw else rows.read
                setattr(completion, name, read(len(tokens)))
        return None


def missing_rows(part: str) -> str:
    return failure(
        f"the engine sent tokens without their {part} rows. Check that vllm-logits is installed, "
        "and allowed by VLLM_PLUGINS, wherever the workers run"
    )


class _PromptRows:
    def __init__(self, spec: Spec, parts: dict[str, RowBuffer], is_streamed: bool) -> None:
        self._parts, self._rows = parts, parts.get("prompt")
        self._table = legacy.LegacyTable.of(spec)
        self._is_streamed, self._is_sent = is_streamed, False

    def on_new_rows(self, state: Any) -> None:
        """Sends the new rows to an HTTP stream at once, in an output that has no completions."""
        # The legacy table is allocated here, where running out of memory fails only this request.
        table = self._table
        if table and table.values is None and (rows := self._parts[table.part_name]).complete:
            table.fill(rows.read().arrays()["dense"])
        if self._is_streamed and self._rows is not None and self._rows.end > self._rows.first:
            from vllm.outputs import RequestOutput

            output = RequestOutput(state.external_req_id, None, None, None, [], finished=False)
            output.prompt_logits, self._is_sent = self._rows.take(), True
            state.queue.put(output)

    def attach(self, output: Any, is_delta: bool, is_raw: bool) -> None:
        """Attaches the rows once all have arrived. An aborted request gets those that have."""
        rows = self._rows
        if rows is not None and not self._is_sent and (rows.complete or output.finished):
            output.prompt_logits = rows.read_raw() if is_raw else rows.read()
            self._is_sent = is_delta
        if self._table is not None:
            self._table.attach(output)
