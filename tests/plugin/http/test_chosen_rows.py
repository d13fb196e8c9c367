"""The `spans` option, and `gather` with a list of ids for each row, over HTTP."""

import base64

import numpy as np
import pytest
import torch
from support.models import tokens
from support.oracle import assert_same

from vllm_logits import Client, Logits, from_openai, from_output

IDS = np.random.default_rng(0).integers(-1, 264, (23, 3))
VIEW = {"spans": [[2, 4], [9, 29], [39, 40]], "gather": IDS.tolist(), "top_k": 2}


def encoded(dtype):
    data = base64.b64encode(IDS.astype(dtype).tobytes()).decode()
    return {"dtype": dtype, "shape": IDS.shape, "data": data}


@pytest.mark.parametrize("encoding", ["base64", "json"])
@pytest.mark.parametrize("ids", [IDS.tolist(), encoded("int32"), encoded("int64")])
def test_replies_and_streams(server, oracle, encoding, ids):
    ask = {"prompt": VIEW | {"gather": ids}, "encoding": encoding}
    body = {"prompt": tokens(40), "max_tokens": 0, "logits": ask}
    reply, chunks = server.json(**body), server.chunks(**body)
    assert "positions" in reply["choices"][0]["prompt_logits"]
    oracle.check_prompt(from_openai(reply), tokens(40), VIEW)
    assert sum("prompt_logits" in chunk["choices"][0] for chunk in chunks) > 1
    assert_same(from_openai(chunks), from_openai(reply), atol=1e-4)


def test_our_client(server, oracle):
    view = VIEW | {"gather": torch.from_numpy(IDS), "spans": np.array(VIEW["spans"])}
    with Client(server.url) as client:
        [scored] = client.score(tokens(40), **view)
        [reply] = client.generate(tokens(40), {"prompt": view}, max_tokens=2, n=2)
        chunks = list(client.stream(tokens(40), {"prompt": view}, max_tokens=1))
    streamed = Logits.concat(c.prompt_logits for c in chunks if c.prompt_logits is not None)
    for rows in (scored, from_output(reply), streamed):
        oracle.check_prompt(rows, tokens(40), VIEW)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("view", "option"),
    [
        ({"gather": [[1]] * 4}, "gather"),
        ({"gather": [[1], [1, 2]]}, "gather[0]"),
        ({"gather": encoded("int32") | {"shape": [5, 3]}}, "gather"),
        ({"spans": [[0, 3], [2, 4]]}, "spans[1]"),
        ({"spans": [[3, 6]]}, "spans"),
        ({"sample": 16_000_000}, "sample"),
    ],
)
def test_a_bad_option_is_a_400_that_names_it(server, view, option, stream):
    response = server.post(prompt=tokens(5), stream=stream, logits={"prompt": view})
    assert response.status_code == 400
    assert response.json()["error"]["param"] == f"logits.prompt.{option}"
