"""Anserini indexes our documents, reads our queries, and gives our dot products as its scores."""

import subprocess

import pytest
from support.commands import forked, succeeds
from support.corpora import ENGINE, RECORDS, write_jsonl
from support.docs import ROOT

from vllm_logits import open_store

# `SearchCollection` contacts other hosts even for a local index, so this calls its parts itself.
SEARCH = """
import io.anserini.search.SimpleImpactSearcher;
import io.anserini.search.topicreader.TsvStringTopicReader;

public class Search {
  public static void main(String[] paths) throws Exception {
    var searcher = new SimpleImpactSearcher(paths[0]);
    var topics = new TsvStringTopicReader(java.nio.file.Path.of(paths[1])).read();
    for (var topic : topics.entrySet())
      for (var hit : searcher.search(topic.getValue().get("title"), 1000))
        System.out.println("hit " + topic.getKey() + " " + hit.docid + " " + hit.score);
  }
}
"""
QUERIES = [{"id": "q-é", "text": "3: café"}, {"id": 7, "text": "the end"}]


def java(*arguments):
    [jar] = (ROOT / ".venv/anserini").rglob("anserini-*.jar")
    command = [ROOT / ".venv/java/bin/java", "-Dstdout.encoding=UTF-8", "-cp", jar, *arguments]
    return succeeds(subprocess.run(command, capture_output=True, text=True))


def impacts(record):
    ids, weights = record.sparse
    return dict(zip(ids.tolist(), (weights * 100).round().tolist(), strict=True))


def test_its_scores_are_our_dot_products(models, tmp_path):
    (documents := tmp_path / "documents").mkdir()
    for name, records in (("d", RECORDS), ("q", QUERIES)):
        corpus = write_jsonl(tmp_path / f"{name}.jsonl", records)
        succeeds(forked("dump", models["llama"], corpus, tmp_path / name, "--sparse=32", *ENGINE))
    succeeds(forked("export", tmp_path / "d", documents / "d.jsonl", "--layout=anserini"))
    succeeds(forked("export", tmp_path / "q", tmp_path / "q.tsv", "--layout=anserini-queries"))
    flags = ["-collection", "JsonVectorCollection", "-impact", "-pretokenized"]
    java("io.anserini.index.IndexCollection", *flags, "-input", documents, "-index", tmp_path / "i")
    (tmp_path / "Search.java").write_text(SEARCH)
    printed = java(tmp_path / "Search.java", tmp_path / "i", tmp_path / "q.tsv")

    hits = [line.split()[1:] for line in printed.splitlines() if line.startswith("hit ")]
    want = {
        (str(query.id), document.id): score
        for query in open_store(tmp_path / "q")
        for document in open_store(tmp_path / "d")
        if (score := sum(x * impacts(document).get(i, 0) for i, x in impacts(query).items()))
    }
    assert len(want) > 48
    # Anserini breaks ties by lowering scores in their last digits.
    assert {(q, d): float(score) for q, d, score in hits} == pytest.approx(want, abs=0.1)
