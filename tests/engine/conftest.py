import pytest
from support.engines import engine


@pytest.fixture(scope="package")
def llm(models):
    """The tiny Llama in its own process: prefill in chunks of 16, and a prefix cache."""
    with engine(models["llama"], logits_processors=["support.scripted:Scripted"]) as llm:
        config = llm.llm_engine.vllm_config
        assert config.scheduler_config.async_scheduling
        assert config.cache_config.enable_prefix_caching
        yield llm
