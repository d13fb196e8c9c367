"""Searches a few dozen passages with sparse vectors, which it makes from logits in two ways.

Without a GPU, set LOGITS_DEVICE=cpu.
"""

import re
from pathlib import Path

from vllm import LLM

from vllm_logits import score, transforms

passages = (Path(__file__).parent / "passages.txt").read_text().splitlines()
# Each query maps to a word that identifies the passage with its answer.
QUERIES = {
    "What makes bread rise?": "sourdough",
    "How do bees find flowers?": "hive",
    "Why does the Moon cause tides?": "gravity",
    "How is coffee made?": "Espresso",
    "Which animal lives in the desert?": "Camels",
    "How do ships avoid rocks?": "lighthouse",
}
llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", max_model_len=256)


def every_position(texts: list[str]) -> list:
    """Returns a vector for each text from the logits at all its positions, like `dump --sparse`.

    A token's weight is relative to a background level, which here is the mean over these texts.
    """
    # Nothing predicts the first token, so BOS goes first, and the text's first word gets a weight.
    with_bos = [f"{llm.get_tokenizer().bos_token} {text}" for text in texts]
    return transforms.sparse_vectors(score(llm, with_bos, top_k=128), top_n=128, scale=100)


def last_position(texts: list[str]) -> list:
    """Returns a vector for each text from one row of logits, as PromptReps does.

    The prompt asks for the most important word, and only tokens of the text itself get a weight.
    """
    prompts = [f'Text: "{text}"\nThe most important word of this text is' for text in texts]
    vectors = []
    for text, rows in zip(texts, score(llm, prompts, dense=True, start=-1), strict=True):
        words = "".join(f" {word}" for word in re.findall(r"\w{4,}", text.lower()))
        text_ids = llm.get_tokenizer().encode(words, add_special_tokens=False)
        vectors.append(transforms.sparse_vector(rows, allowed_ids=text_ids, scale=100))
    return vectors


def similarity(query: dict[int, int], passage: dict[int, int]) -> int:
    return sum(weight * passage.get(token_id, 0) for token_id, weight in query.items())


for encode in (every_position, last_position):
    vectors = [
        dict(zip(vector.ids.tolist(), vector.weights.tolist(), strict=True))
        for vector in encode([*QUERIES, *passages])
    ]
    index, found = dict(zip(passages, vectors[len(QUERIES) :], strict=True)), 0
    for (question, answer), query in zip(QUERIES.items(), vectors, strict=False):
        best = sorted(index, key=lambda passage: -similarity(query, index[passage]))[:3]
        found += any(answer in passage for passage in best)
        print(f"  {question} -> {best[0]}")
    print(f"{encode.__name__}: {found} of {len(QUERIES)} answers in the top 3")
