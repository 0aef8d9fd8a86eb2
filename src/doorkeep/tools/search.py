"""Ranks tools for a model's search query or a user's message, using BM25F with synonyms."""

import heapq
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from doorkeep.calls import Tool
from doorkeep.tools.names import build_model_name, normalize_name
from doorkeep.tools.tokenizer import stem_tokens, tokenize_identifier, tokenize_text

type Scores = dict[int, float]  # Keyed by the tool's index.


class _FieldTokens(NamedTuple):
    name: list[str]
    server: list[str]
    description: list[str]
    arguments: list[str]


_FIELD_WEIGHTS = (3, 2, 1, 0.5)  # In the order of `_FieldTokens`.
_SATURATION = 1.2  # BM25's k1.
_LENGTH_PENALTY = 0.4  # BM25's b.
_AFFIX_WEIGHT = 2
_SYNONYM_WEIGHT = 0.7
_MAX_TEXT_LENGTH = 4000  # The number of characters read from a field or a query.
_MAX_QUERY_STEMS = 48  # The rarest stems are used.

# A message contains a value, such as a URL, where a tool's description names the value's type.
_VALUE_PATTERNS = {
    "url web": re.compile(r"https?://|\bwww\."),
    "file": re.compile(r"\w\.[a-z]{1,4}\b(?![\w/]|\.\w)"),
    "directory": re.compile(r"(?<!\S)(~|\.\.?)?/[\w/-]++(?!\.\w)"),
    "issue": re.compile(r"\b[A-Z]{2,10}-\d+\b"),
    "commit": re.compile(r"\b(?=\d{0,39}[a-f])(?=[a-f]{0,39}\d)[\da-f]{7,40}\b"),
    "time": re.compile(r"\b\d\d?:\d\d\b"),
    "get": re.compile(r"\?(?!\S)"),  # Matches a question.
}


class ToolIndex:
    def __init__(self, tools: Sequence[Tool]) -> None:
        self._tools = tools
        self._scores_by_stem = _compute_scores(tools)
        self._indexes_by_name: defaultdict[str, list[int]] = defaultdict(list)
        for index, tool in enumerate(tools):
            for name in (tool.name, tool.label, build_model_name(tool.server, tool.name)):
                self._indexes_by_name[name].append(index)

    def search_tools(self, query: str, limit: int = 5) -> list[Tool]:
        """Return the tools that `query` names, then the others by descending score. A score of 0 is omitted."""
        if len(query) > _MAX_TEXT_LENGTH:  # The request precedes or follows the pasted text.
            query = f"{query[: _MAX_TEXT_LENGTH // 2]} {query[-_MAX_TEXT_LENGTH // 2 :]}"
        totals = [0.0] * len(self._tools)
        for stem in self._select_stems(query):
            for index, score in self._scores_by_stem[stem].items():
                totals[index] += score

        tiers = [self._indexes_by_name[name] for name in _extract_names(query) if name in self._indexes_by_name]
        tiers.append([index for index, total in enumerate(totals) if total])
        ranked_indexes: list[int] = []
        for tier in tiers:
            ranked_indexes += heapq.nlargest(limit, tier, key=totals.__getitem__)
        return [self._tools[index] for index in dict.fromkeys(ranked_indexes)][:limit]

    def _select_stems(self, query: str) -> list[str]:
        value_types = " ".join(value_type for value_type, pattern in _VALUE_PATTERNS.items() if pattern.search(query))
        tokens = tokenize_text(f"{query} {value_types}") + tokenize_identifier(query)
        stems = set(stem_tokens(tokens).values()) & self._scores_by_stem.keys()
        return sorted(stems, key=lambda stem: (len(self._scores_by_stem[stem]), stem))[:_MAX_QUERY_STEMS]


def _extract_names(query: str) -> Iterable[str]:
    """Within a sentence, only identifiers count as names: a word such as `fetch` matches a tool's name by chance."""
    candidates = re.findall(r"\w+(?:[.-]\w+)*", query)
    identifiers = [candidate for candidate in candidates if re.search(r"[_.-]|[a-z][A-Z]", candidate)]
    return dict.fromkeys([query.strip(), normalize_name(query), *identifiers])


def _tokenize_fields(tool: Tool) -> _FieldTokens:
    argument_texts = []
    properties = tool.schema.get("properties")
    if isinstance(properties, dict):
        for name, schema in properties.items():
            argument_texts.append(name)
            if isinstance(schema, dict):
                argument_texts += [str(schema.get("description", "")), str(schema.get("enum", ""))]
    return _FieldTokens(
        tokenize_identifier(tool.name[:_MAX_TEXT_LENGTH]),
        tokenize_identifier(tool.server),
        tokenize_text(tool.description[:_MAX_TEXT_LENGTH]),
        tokenize_identifier(" ".join(argument_texts)[:_MAX_TEXT_LENGTH]),
    )


def _compute_scores(tools: Sequence[Tool]) -> dict[str, Scores]:
    """Precompute all weights, so that a search only sums them."""
    lines = Path(__file__).with_name("synonyms.txt").read_text("utf-8").splitlines()
    synonym_groups = [line.split() for line in lines if not line.startswith("#")]
    documents = [_tokenize_fields(tool) for tool in tools]
    vocabulary = set[str]().union(*synonym_groups, *chain.from_iterable(documents))
    stems_by_token = stem_tokens(vocabulary)

    frequencies_by_stem = _count_stems(documents, stems_by_token)
    for index, document in enumerate(documents):
        for affix in _iterate_affixes(document.name):
            if affix in vocabulary:
                frequencies_by_stem[stems_by_token[affix]].setdefault(index, _AFFIX_WEIGHT)
    scores = {stem: _apply_bm25(frequencies, len(tools)) for stem, frequencies in frequencies_by_stem.items()}
    stem_groups = [{stems_by_token[token] for token in group} for group in synonym_groups]
    return scores | _expand_synonyms(scores, stem_groups)


def _count_stems(documents: list[_FieldTokens], stems_by_token: dict[str, str]) -> defaultdict[str, Scores]:
    """Return term frequencies, weighted by field and normalized by field length."""
    frequencies_by_stem: defaultdict[str, Scores] = defaultdict(dict)
    columns = zip(*documents, strict=True)
    for field_weight, column in zip(_FIELD_WEIGHTS, columns, strict=False):
        average_length = sum(map(len, column)) / len(column) or 1
        for index, tokens in enumerate(column):
            weight = field_weight / (1 - _LENGTH_PENALTY + _LENGTH_PENALTY * len(tokens) / average_length)
            for token, count in Counter(tokens).items():
                frequencies = frequencies_by_stem[stems_by_token[token]]
                frequencies[index] = frequencies.get(index, 0) + count * weight
    return frequencies_by_stem


def _iterate_affixes(name_tokens: list[str]) -> Iterable[str]:
    """Yield prefixes and suffixes, since names concatenate words, as in `changelog`."""
    for token in name_tokens:
        for length in range(4, min(len(token) - 1, 16)):
            yield token[:length]
            yield token[-length:]


def _apply_bm25(frequencies: Scores, tool_count: int) -> Scores:
    # The square root prevents one rare, incidental token in a message from outweighing the others.
    idf = math.sqrt(math.log(1 + (tool_count - len(frequencies) + 0.5) / (len(frequencies) + 0.5)))
    return {index: idf * frequency / (frequency + _SATURATION) for index, frequency in frequencies.items()}


def _expand_synonyms(scores: dict[str, Scores], stem_groups: list[set[str]]) -> dict[str, Scores]:
    """A stem counts once for each tool, with the maximum of its score and its synonyms' weighted scores."""
    expanded_scores: dict[str, Scores] = {}
    for group in stem_groups:
        for stem in group:
            max_scores = expanded_scores.setdefault(stem, dict(scores.get(stem, {})))
            for synonym in group - {stem}:
                for index, score in scores.get(synonym, {}).items():
                    max_scores[index] = max(max_scores.get(index, 0), score * _SYNONYM_WEIGHT)
    return expanded_scores
