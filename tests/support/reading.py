"""What `dump` makes of its input, up to where an engine would take over."""

import dataclasses
import functools

from vllm_logits import View
from vllm_logits.cli import scorers
from vllm_logits.dump import records, tally
from vllm_logits.dump.blocks import Cutter
from vllm_logits.dump.corpus import Corpus
from vllm_logits.dump.encoder import Encoder
from vllm_logits.dump.items import Item
from vllm_logits.dump.task import Task


def teacher_of(model, max_tokens=500, flags=()):
    teacher, _ = scorers.on_engines(model, list(flags), Task(view=View()), False, None)
    return dataclasses.replace(teacher, max_model_len=max_tokens + 1)


class Reader:
    def __init__(self, teacher):
        self.teacher, self.decode = teacher, teacher.tokenizer.decode

    def corpus(self, *patterns, kind=None, encoding=None, columns=(), generate=None):
        reading = records.reading(list(columns), bool(generate), encoding)
        return Corpus(list(map(str, patterns)), kind, reading, patterns[0] / "out")

    def blocks(self, *patterns, kind=None, encoding=None, skip=False, start=0, **options):
        task = Task(view=View(start=start), **options)
        corpus = self.corpus(
            *patterns, kind=kind, encoding=encoding, columns=task.columns, generate=task.generate
        )
        return Cutter(corpus).blocks(0, Encoder(self.teacher, task), lambda _: 1, 1 << 16, skip)

    def examples(self, *patterns, **options):
        return [each for block in self.blocks(*patterns, **options) for each in block.examples]

    def read(self, *patterns, **options):
        return [[x.id, self.decode(x.token_ids)] for x in self.examples(*patterns, **options)]

    def warnings(self, *patterns, **options):
        """Each kind's count."""
        tallies = (block.warnings for block in self.blocks(*patterns, **options))
        return {kind: x["count"] for kind, x in functools.reduce(tally.joined, tallies).items()}

    def encode(self, record, warnings=None, **options):
        encoder = Encoder(self.teacher, Task(view=View(), **options))
        return encoder(Item("", 1, 0, record), 0, {} if warnings is None else warnings)

    def shown(self, example):
        """The example's text, and the tokens that its rows predict."""
        ids, predicted = example.token_ids, example.positions + 1
        return self.decode(ids), self.decode(ids[predicted[predicted < len(ids)]])
