"""Turns each record's rows into a sparse vector, as they arrive."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from vllm_logits import transforms
from vllm_logits.dump.examples import Example, Result, Scored, Scorer, example_of, record_of
from vllm_logits.dump.model_info import ModelInfo
from vllm_logits.dump.runners.pipeline import is_finite
from vllm_logits.logits import Logits
from vllm_logits.store import Record, manifest
from vllm_logits.tokens import Input, Options

# These texts have no topic. They show how likely each token usually is, and a vector's weights are
# relative to that background. All stores use them, so queries can be matched with documents.
BACKGROUND_TEXTS = (
    "It was late when they finally came back, and nobody said a word about it.",
    "The results of the study are described in the next section.",
    "What do you think we should do about it?",
    "There are several reasons why this happens, and some of them are not obvious.",
    "She asked whether anything had changed since the last time.",
    "How does it work, and why is it important?",
    "In general, the first step is the hardest one to take.",
    "This is one of the most common kinds, and it is found in many places.",
    "Please let us know if you have any questions or comments.",
    "The number has grown over the past few years, according to a recent report.",
    "Which of these is the best one to use?",
    "Most people agree that it is better to wait than to act too soon.",
    "It is made of two parts, which are joined together at one end.",
    "He had never seen anything like it before.",
    "Where did it come from, and when did it begin?",
    "Some of them are larger than others, but all of them have the same purpose.",
    "If you need more, you can always add another one later.",
    "They were first used a long time ago, and are still in use today.",
    "Who is responsible for this, and what happens next?",
    "A small change in one thing can have a large effect on another.",
    "We spent the whole day there, and then we went home.",
    "The term refers to a process by which one form is turned into another.",
    "Why do some things last while others do not?",
    "However, it is not always possible to tell the difference.",
)


def background_ids(model: ModelInfo) -> list[list[int]]:
    inputs = (Input(text, None, Options(for_retrieval=True)) for text in BACKGROUND_TEXTS)
    return [model.encode(given).ids[: model.max_tokens].tolist() for given in inputs]


def with_vectors(score: Scorer, top_n: int, texts: list[list[int]], folder: Path) -> Scorer:
    """Wraps a scorer. It first scores `texts` as the background, unless the store has that."""
    if not (file := folder / manifest.BACKGROUND).exists():
        results = score(example_of(ids) for ids in texts)
        usual = transforms.sparse_background(record_of(result).logits for result in results)
        Logits(vocab_size=len(usual), pooled=usual).save(file)
    background = Logits.load(file).pooled
    nothing = torch.zeros(0, dtype=torch.int32), Logits(vocab_size=len(background))

    def vectors(examples: Iterable[Example]) -> Iterator[Result]:
        for result in score(examples):
            # Rows that are not finite pass as they are, and `write_shard` rejects them.
            if isinstance(result, Scored) and is_finite(result.record.logits):
                [vector] = transforms.sparse_vectors([result.record.logits], background, top_n)
                result = Scored(Record(result.record.id, *nothing, vector))
            yield result

    return vectors
