"""An `AsyncLLM` that blocking tests can drive."""

import asyncio
import contextlib
import uuid

from vllm import AsyncEngineArgs
from vllm.v1.engine.async_llm import AsyncLLM

from support.engines import DEFAULTS
from support.marking import starts_engine


class Streams:
    def __init__(self, runner, llm):
        self.run, self.llm = runner.run, llm

    async def read(self, prompt, params, pause=0.0, abort_after=None):
        outputs, request_id = [], uuid.uuid4().hex
        prompt = {"prompt_token_ids": prompt} if isinstance(prompt, list) else prompt
        async for output in self.llm.generate(prompt, params, request_id):
            outputs.append(output)
            if len(outputs) == abort_after:
                await self.llm.abort(request_id)
            await asyncio.sleep(pause)
        return outputs

    def collect(self, *args, **kwargs):
        return self.run(self.read(*args, **kwargs))

    def probe(self, method, *args):
        """Calls a method of `support.probes.Probes` in the worker, and returns its result."""
        return self.run(self.llm.collective_rpc(method, args=args))[0]


@starts_engine
@contextlib.contextmanager
def async_engine(model, **options):
    async def start():
        return AsyncLLM.from_engine_args(AsyncEngineArgs(model=model, **DEFAULTS | options))

    with asyncio.Runner() as runner:
        llm = runner.run(start())
        try:
            yield Streams(runner, llm)
            assert not llm.output_processor.request_states
        finally:
            llm.shutdown()
