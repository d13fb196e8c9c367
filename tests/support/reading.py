"""What `dump` makes of its input, up to where an engine would take over."""

import dataclasses
import functools

from vllm_logits import View, tokens
from vllm_logits.cli import engine
from vllm_logits.dump import model_info, tally
from vllm_logits.dump.blocks import BlockBuilder, encode_here
from vllm_logits.dump.encoder import ItemEncoder
from vllm_logits.dump.readers.corpus import FileCorpus
from vllm_logits.dump.readers.items import Item
from vllm_logits.dump.records import layouts
from vllm_logits.dump.task import Task


def teacher_of(model, max_tokens=500, flags=()):
    config = engine.engine_args(model, list(flags)).create_model_config()
    teacher = model_info.of_config(model, config, "auto", None)
    return dataclasses.replace(teacher, max_model_len=max_tokens + 1)


def with_tokenizer(teacher, tokenizer, **changes):
    encode = tokens.Encoder(lambda: tokenizer)
    return dataclasses.replace(teacher, tokenizer=tokenizer, encode=encode, **changes)


class Reader:
    def __init__(self, teacher):
        self.teacher, self.decode = teacher, teacher.tokenizer.decode

    def corpus(self, *patterns, task=None):
        reading = layouts.reading(task or Task(view=View()))
        return FileCorpus(list(map(str, patterns)), reading, patterns[0] / "out")

    def blocks(self, *patterns, kind=None, skip=False, start=0, **options):
        on_error = "skip" if skip else "stop"
        task = Task(view=View(start=start), format=kind, on_error=on_error, **options)
        corpus = self.corpus(*patterns, task=task)
        encoded = encode_here(ItemEncoder(self.teacher, task), enumerate(corpus))
        return BlockBuilder(encoded, task).blocks()

    def examples(self, *patterns, **options):
        return [each for block in self.blocks(*patterns, **options) for each in block.examples]

    def read(self, *patterns, **options):
        return [[x.id, self.decode(x.token_ids)] for x in self.examples(*patterns, **options)]

    def warnings(self, *patterns, **options):
        """Each kind's count."""
        tallies = (block.warnings for block in self.blocks(*patterns, **options))
        return {kind: x["count"] for kind, x in functools.reduce(tally.joined, tallies).items()}

    def encode(self, record, warnings=None, **options):
        encoder = ItemEncoder(self.teacher, Task(view=View(), **options))
        return encoder(Item(1, record), 0, {} if warnings is None else warnings)

    def shown(self, example):
        """The example's text, and the tokens that its rows predict."""
        ids, predicted = example.token_ids, example.positions + 1
        return self.decode(ids), self.decode(ids[predicted[predicted < len(ids)]])
