"""`Head`, a copy of a model's LM head that works without the model."""

import copy
import json
from typing import Any

import torch

from vllm_logits import fingerprint
from vllm_logits.checks import VALUE_DTYPES, OptionError, refuse
from vllm_logits.compute.final_norm import FinalNorm
from vllm_logits.files import FilePath, Format
from vllm_logits.head import fetch, rebuild
from vllm_logits.logits import HEAD_ID_TAG, Logits, dtype_name
from vllm_logits.request.columns import Column, HeadShape
from vllm_logits.request.options import View, parse_view

_FORMAT = Format("vllm-logits/head", 2, "Head.save")
_NO_NORM = (
    "needs the model's final norm, which this head lacks. Take the head from an engine that has "
    "the setting layers and allows a lens, or write it with `vllm-logits head MODEL FILE --lens`."
)
_TRIES = 3  # A download starts again if the weights are updated while it runs.


class Head:
    """logits = scale * cap(hidden @ weight.T + bias), where cap(x) = soft_cap * tanh(x / soft_cap).

    Get one from `from_llm`, `Client.head` or `load`. It computes in its weight's dtype, on its
    weight's device.

    Attributes:
        id: A fingerprint of the head's values. Hidden states carry it as `Logits.head_id`.
        norm: The model's final norm, for a lens. Only an engine that offers layers can check it, so
            the head of any other has None.
    """

    def __init__(
        self,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        soft_cap: float | None = None,
        scale: float = 1.0,
        norm: FinalNorm | None = None,
    ) -> None:
        if weight.ndim != 2 or weight.dtype not in VALUE_DTYPES.values():
            refuse("weight", f"[vocabulary, hidden] in {', '.join(VALUE_DTYPES)}", weight.shape)
        if bias is not None and bias.shape != weight.shape[:1]:
            refuse("bias", f"of shape [{len(weight)}]", bias.shape)
        self.weight, self.bias, self.soft_cap, self.scale = weight, bias, soft_cap, scale
        self.norm = None if norm is None else norm.to(weight.device)
        self.vocab_size, self.hidden_size = weight.shape
        shape = self.vocab_size, self.hidden_size
        self.id = fingerprint.head_id(fingerprint.checksum(weight, bias), shape, soft_cap, scale)

    @staticmethod
    def from_llm(llm: Any) -> "Head":
        """Returns the head of a running `vllm.LLM`, checked against the engine's own logits.

        The same object comes back until the engine's weights change.
        """
        return fetch_head(fetch.worker_call_of(llm), llm)

    def __call__(self, hidden: torch.Tensor | Logits) -> torch.Tensor:
        """Returns `[..., V]` logits from `[..., H]` hidden states, or a result that has them."""
        states = self._hidden_of(hidden).to(self.weight)
        logits = torch.nn.functional.linear(states, self.weight, self.bias)
        if self.soft_cap is not None:
            logits = (logits / self.soft_cap).tanh() * self.soft_cap
        return logits if self.scale == 1 else logits * self.scale

    @torch.no_grad()
    def view(self, result: Logits, **options: Any) -> Logits:
        """Computes what the engine would return for these `View` options, a chunk at a time.

        It starts from the result's `hidden`, or with `lens` from its `residuals`. The temperature
        is the result's own, unless it is given.
        """
        if not isinstance(result, Logits):
            refuse("result", "a Logits with hidden states", type(result))
        view = parse_view({"temperature": result.temperature} | options, "view")
        states = Column(self._states_for(view, result).dtype, (self.hidden_size,))
        shape = HeadShape(states, Column(self.weight.dtype, (self.vocab_size,)))
        return rebuild.apply(view, result, self, shape, self.weight.device, self.id, self.norm)

    def to(self, *args: Any, **kwargs: Any) -> "Head":
        """Returns the head on another device or in another dtype, like `torch.Tensor.to`."""
        moved = copy.copy(self)
        moved.weight = self.weight.to(*args, **kwargs)
        moved.bias = None if self.bias is None else self.bias.to(*args, **kwargs)
        moved.norm = None if self.norm is None else self.norm.to(moved.weight.device)
        return moved

    def save(self, path: FilePath) -> None:
        """Writes one safetensors file atomically."""
        tensors = {"weight": self.weight} | ({} if self.bias is None else {"bias": self.bias})
        facts = {name: json.dumps(getattr(self, name)) for name in ("soft_cap", "scale")}
        facts |= {"head_id": self.id, "checksum": str(fingerprint.checksum(self.weight, self.bias))}
        if self.norm is None:  # Version 2 only adds the norm, so older releases can read this one.
            facts["format_version"] = "1"
        else:
            fields = dict(vars(self.norm))
            tensors |= {"norm_weight": fields.pop("weight"), "norm_bias": fields.pop("bias")}
            facts |= {"norm": json.dumps(fields), "norm_id": self.norm.id}
        _FORMAT.save(path, tensors, facts)

    @classmethod
    def load(cls, path: FilePath) -> "Head":
        with _FORMAT.loading(path) as (tensors, metadata):
            facts = {name: json.loads(metadata[name]) for name in ("soft_cap", "scale")}
            if "norm" in metadata:
                arrays = tensors["norm_weight"], tensors["norm_bias"]
                facts["norm"] = FinalNorm(*arrays, **json.loads(metadata["norm"]))
            head = cls(tensors["weight"], tensors.get("bias"), **facts)
            is_intact = fingerprint.checksum(head.weight, head.bias) == int(metadata["checksum"])
            if not is_intact or _norm_id(head) != metadata.get("norm_id"):
                raise ValueError("it is damaged (its values do not match their checksum).")
            head.id = metadata["head_id"]  # The id is that of the weights before any `to(dtype)`.
            return head

    def __repr__(self) -> str:
        weight = f"{dtype_name(self.weight.dtype)}{list(self.weight.shape)}"
        norm = "" if self.norm is None else f", norm={self.norm!r}"
        return (
            f"Head(id={self.id!r}, weight={weight}, "
            f"bias={self.bias is not None}, soft_cap={self.soft_cap}, scale={self.scale:g}{norm})"
        )

    def _states_for(self, view: View, result: Logits) -> torch.Tensor:
        """Returns the states that a view starts from, after checking that they are this model's."""
        if rebuild.reads_hidden(view):
            return self._hidden_of(result)
        if result.residuals is None:
            raise ValueError(f'{result!r} has no residuals. Ask for them with "layers".')
        self._check_origin(result.residuals, result.head_id)
        if view.lens is not None and self.norm is None:
            raise OptionError("view.lens", _NO_NORM)
        if view.lens is not None and result.norm_id not in (None, _norm_id(self)):
            raise ValueError(
                f"These residuals (final norm {result.norm_id}) are from other weights than this "
                f"head (final norm {_norm_id(self)}). Use the head of the engine that gave them."
            )
        return result.residuals

    def _hidden_of(self, given: torch.Tensor | Logits) -> torch.Tensor:
        """Returns the hidden states, after checking that they belong to this head."""
        hidden = given.hidden if isinstance(given, Logits) else given
        if hidden is None:
            has_layers = isinstance(given, Logits) and given.residuals is not None
            instead = ", or use Head.view with lens" * has_layers
            raise ValueError(
                f'{given!r} has no hidden states. Ask for them with "hidden": true{instead}.'
            )
        origin = given.head_id if isinstance(given, Logits) else getattr(hidden, HEAD_ID_TAG, None)
        self._check_origin(hidden, origin)
        return hidden

    def _check_origin(self, hidden: torch.Tensor, origin: str | None) -> None:
        if origin not in (None, self.id) or hidden.shape[-1] != self.hidden_size:
            raise ValueError(
                f"These hidden states (width {hidden.shape[-1]}, head {origin or 'not recorded'}) "
                f"are from another model, or other weights, than this head (width "
                f"{self.hidden_size}, head {self.id}). Use the head of the engine that gave them."
            )


def _norm_id(head: Head) -> str | None:
    return None if head.norm is None else head.norm.id


def fetch_head(workers: fetch.WorkerCall, holder: Any) -> Head:
    """Downloads and checks an engine's head. It is cached on `holder` until the weights change."""
    facts = fetch.head_description(workers("describe"))
    head = getattr(holder, "_logits_head", None)
    if head is not None and (head.id, _norm_id(head)) == (facts["id"], facts.get("norm_id")):
        return head
    for _ in range(_TRIES):
        holder._logits_head = head = None  # This frees the old weights before the download.
        norm = FinalNorm.from_json(facts["norm"]) if "norm" in facts else None
        head = Head(*fetch.download(workers, facts), facts["soft_cap"], facts["scale"], norm)
        if head.id == facts["id"]:
            head = head.to(VALUE_DTYPES[facts["head_dtype"]])
            if fetch.reproduces(workers, head, head.weight):
                holder._logits_head = head
                return head
        # A mismatch may be due to an update of the weights. Without one, a retry is useless.
        earlier, facts = facts, fetch.head_description(workers("describe"))
        if head.id == earlier["id"] == facts["id"]:
            raise ValueError(fetch.NOT_REPRODUCED)
    raise ValueError(
        f"The engine's weights changed each of the {_TRIES} times that its head was read. Ask "
        "for it between two updates of the weights."
    )
