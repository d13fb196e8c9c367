"""Tasks for lm-evaluation-harness, in local files."""

import json
import random

import pytest

WORDS = "a an the cat dog sun sea runs sleeps shines café red over under".split()  # noqa: SIM905
# By the global generator, as some of the harness's own tasks shuffle their choices.
SHUFFLING = """
import random

def shuffled(docs):
    return docs.select(random.sample(range(len(docs)), len(docs)))
"""
TASKS = {
    "choices": {
        "output_type": "multiple_choice",
        "doc_to_text": "Q: {{question}}\nA:",
        "doc_to_choice": "choices",
        "process_docs": "SHUFFLED",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "letters": {
        "output_type": "multiple_choice",
        "doc_to_text": "{{question}}:",
        "doc_to_choice": ["A", "B", "C", "D"],
        "doc_to_target": "answer",
        "target_delimiter": "",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_mutual_info"}],
    },
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{text}}",
        "num_fewshot": 0,
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "answers": {
        "output_type": "generate_until",
        "doc_to_text": "{{question}}",
        "doc_to_target": "{{choices[answer]}}",
        # More stop strings than a server takes.
        "generation_kwargs": {"until": ["zz", "<user>", *"#$%&()*+"], "max_gen_toks": 24},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def write_tasks(folder, tasks=TASKS, records=None):
    """By default, some questions are too long for a model of 64 tokens, and one for one of 512."""
    rng = random.Random(0)

    def words(count):
        return " ".join(rng.choices(WORDS, k=count))

    records = records or [
        {
            "question": words(length),
            "choices": [words(count) for count in (1, 2, 4, 1)],
            "answer": rng.randrange(4),
            "text": words(2 * length - 2),
        }
        for length in (2, 3, 5, 9, 30, 140)
    ]
    (data := folder / "data.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    source = {"dataset_path": "json", "test_split": "train", "fewshot_split": "train"}
    source["dataset_kwargs"] = {"data_files": str(data), "cache_dir": str(folder / "cache")}
    for name, task in tasks.items():
        text = json.dumps({"task": name} | source | task)
        (folder / f"{name}.yaml").write_text(text.replace('"SHUFFLED"', "!function docs.shuffled"))
    (folder / "docs.py").write_text(SHUFFLING)
    return folder


def evaluate(backend, arguments, folder, tasks=tuple(TASKS), **options):
    import lm_eval
    from lm_eval.tasks import TaskManager

    import vllm_logits.integrations.lm_eval  # noqa: F401

    manager = TaskManager(include_path=str(folder), include_defaults=False)
    device = "cpu" if backend == "hf" else None
    return lm_eval.simple_evaluate(
        backend, arguments, list(tasks), task_manager=manager, device=device, **options
    )


def read_results(folder):
    """What `--output_path` and `--log_samples` wrote, as `evaluate` gives it."""
    [results] = folder.rglob("results_*.json")
    samples = {
        file.name.split("_")[1]: list(map(json.loads, file.read_text().split("\n")[:-1]))
        for file in folder.rglob("samples_*.jsonl")
    }
    return json.loads(results.read_text()) | {"samples": samples}


def check_same(got, want):
    """Files hold each value as a text."""
    assert got["samples"].keys() == want["samples"].keys()
    for task, samples in want["samples"].items():
        for ours, theirs in zip(got["samples"][task], samples, strict=True):
            for [a], [b] in zip(ours["resps"], theirs["resps"], strict=True):
                if isinstance(b, str):
                    assert a == b
                elif isinstance(b, float):
                    assert float(a) == pytest.approx(b, abs=1e-3)
                else:
                    assert (float(a[0]), str(a[1])) == (pytest.approx(b[0], abs=1e-3), str(b[1]))
        for name, value in want["results"][task].items():
            same = pytest.approx(value, rel=1e-6) if isinstance(value, float) else value
            assert got["results"][task][name] == same
