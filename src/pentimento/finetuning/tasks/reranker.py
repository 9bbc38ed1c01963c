"""Data for rerankers and reward models, which are sequence classifiers with a single output.

Each example is one candidate for a query, and its value is 1 if it is relevant and 0 if not. The candidates of a query
share their `document`, so that no split or resampling parts them.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from pentimento.common import InputError
from pentimento.finetuning.data.conversations import parse_list
from pentimento.finetuning.data.corpus import Corpus, Example
from pentimento.finetuning.data.formats import Row
from pentimento.finetuning.data.labelled import PLACEHOLDER_LABEL, SCORE_COLUMNS, make_text_example, parse_number
from pentimento.finetuning.data.options import DataConfig, Preprocessing
from pentimento.finetuning.data.records import Records, cell_to_text, compute_document_id
from pentimento.finetuning.notices import Code

# The usual names of a column with one candidate or a list of them, in order of preference.
CANDIDATE_COLUMNS = ("document", "documents", "docs", "passage", "passages", "answer", "response", "sentence")

# The usual names of the column of queries.
_QUERY_COLUMNS = ("query", "anchor", "question")

# The names of columns of relevant candidates: pos, positive or positives, perhaps with a number, as in positive_1.
_POSITIVE_COLUMN = re.compile(r"pos(\w{2,}ves?)?(_\d+)?")

# The same for irrelevant candidates.
_NEGATIVE_COLUMN = re.compile(r"neg(\w{2,}ves?)?(_\d+)?")

# Where the data has no negatives, each query is given so many candidates of other queries instead.
_N_SAMPLED_NEGATIVES = 7

# No query with its candidates takes fewer tokens. This bounds how many queries a budget of tokens can hold.
_MIN_TOKENS_PER_QUERY = 8

# The texts of one query's candidates, each with its relevance, or with None if the data does not say.
_Candidates: TypeAlias = dict[str, float | None]


class _RankingColumns(NamedTuple):
    """The columns of a data set of queries and candidates.

    Attributes:
        query: The query.
        candidates: One candidate, or a list of them.
        relevance: The relevance of each of those.
        positives: Columns of candidates that are all relevant.
        negatives: Columns of candidates that are all irrelevant.
    """

    query: str
    candidates: str | None
    relevance: str | None
    positives: list[str]
    negatives: list[str]


def read_rankings(records: Records, preprocessing: Preprocessing, data_config: DataConfig) -> Corpus | None:
    """Read pairs of a chosen and a rejected response, or queries with candidates that are relevant or not.

    Returns:
        The corpus, or None if the rows are of neither form. They may then be a regression's.
    """
    preference_columns = records.find_column_pair([("chosen", "rejected")])
    if preference_columns:
        pairs = _iter_preference_pairs(records, preference_columns, preprocessing, data_config)
        return _make_corpus(records, pairs, data_config.max_tokens, labelled=True)

    columns = _find_columns(records, data_config)
    if columns is None:
        return None
    queries = _sample_queries(records, columns, data_config)
    relevances = {relevance for candidates in queries.values() for relevance in candidates.values()}
    if not relevances <= {0, 1, None}:
        return None  # Graded scores are numbers to predict.
    if columns.relevance and not any(_has_both_labels(candidates) for candidates in queries.values()):
        return None  # These are labelled pairs, with nothing to rank.

    # If each query has just one candidate, that is taken as its positive although no label says so.
    labelled = None not in relevances or all(len(candidates) == 1 for candidates in queries.values())
    if not labelled:
        records.add_notice(Code.LABELLED_BY_OLD_MODEL, [records.name])
    elif 0 not in relevances:
        queries = _add_sampled_negatives(queries, data_config.seed)
        records.add_notice(Code.NEGATIVES_DRAWN, count=_N_SAMPLED_NEGATIVES)

    usable_queries = {query: candidates for query, candidates in queries.items() if _can_rank(candidates, labelled)}
    records.report_skipped_rows(
        len(queries) - len(usable_queries), "their query lacks a relevant or an irrelevant document"
    )
    groups = _iter_query_examples(usable_queries, preprocessing, data_config)
    return _make_corpus(records, groups, data_config.max_tokens, labelled)


def mark_top_candidates(corpus: Corpus, scores: Tensor) -> Tensor:
    """Give a relevance of 1 to each query's highest-scoring candidate, and 0 to the rest. Both are (n_examples, 1)."""
    relevances = torch.zeros(len(corpus), 1)
    for candidate_indices in corpus.examples_by_document:
        top_position = int(scores[candidate_indices].argmax())
        relevances[candidate_indices[top_position]] = 1
    return relevances


def _make_corpus(records: Records, groups: Iterable[list[Example]], max_tokens: int, labelled: bool) -> Corpus:
    """Make a corpus of the first groups of candidates that fit in `max_tokens`. Each is taken whole, and only once."""
    groups_by_document: dict[int, list[Example]] = {}
    remaining_tokens = max_tokens
    for group in groups:
        remaining_tokens -= sum(example.n_tokens for example in group)
        if remaining_tokens < 0:
            break
        document = compute_document_id(*sorted(str(example.document) for example in group))
        groups_by_document[document] = [example._replace(document=document) for example in group]
    examples = [example for group in groups_by_document.values() for example in group]
    return Corpus(records.name, examples, notices=records.notices, task="ranks", has_labels=labelled)


def _set_relevance(example: Example, relevance: float) -> Example:
    return example._replace(target_scores=torch.tensor([float(relevance)]))


def _iter_preference_pairs(
    records: Records, columns: tuple[str, str], preprocessing: Preprocessing, data_config: DataConfig
) -> Iterator[list[Example]]:
    """Yield the examples of each row's chosen and rejected responses, with the rows in a random order."""
    chosen_column, rejected_column = columns
    for location, row in records.iter_shuffled(columns, data_config.seed):
        prompt = row.get("prompt", "")
        chosen = _tokenize_response(prompt, row.get(chosen_column), location, preprocessing, data_config)
        rejected = _tokenize_response(prompt, row.get(rejected_column), location, preprocessing, data_config)
        yield [_set_relevance(chosen, 1), _set_relevance(rejected, 0)]


def _tokenize_response(
    prompt: Any, response: Any, location: str, preprocessing: Preprocessing, data_config: DataConfig
) -> Example:
    """Tokenize a prompt and a response, each a text or a list of messages, as TRL's `RewardTrainer` does."""
    tokenizer = preprocessing.processor
    response_messages = parse_list(response)
    if response_messages:
        prompt_messages = parse_list(prompt) or []
        try:
            text = tokenizer.apply_chat_template(prompt_messages + response_messages, tokenize=False)
        except Exception as error:  # A template may raise anything.
            raise InputError(f"The messages at {location} do not go through a chat template: {error}") from error
        add_special_tokens = False  # The template has written them.
    else:
        text = cell_to_text(prompt, location) + cell_to_text(response, location)
        if tokenizer.eos_token and not text.endswith(tokenizer.eos_token):
            text += tokenizer.eos_token
        add_special_tokens = True
    return make_text_example(
        [text], PLACEHOLDER_LABEL, preprocessing, data_config, add_special_tokens=add_special_tokens
    )


def _find_columns(records: Records, data_config: DataConfig) -> _RankingColumns | None:
    """Find the columns of queries and candidates. Return None if there are none, or the user chose one text column."""
    query_column = records.find_column(_QUERY_COLUMNS)
    candidate_column = records.find_column(CANDIDATE_COLUMNS)
    positive_columns = [name for name in records.columns if _POSITIVE_COLUMN.fullmatch(name.casefold())]
    negative_columns = [name for name in records.columns if _NEGATIVE_COLUMN.fullmatch(name.casefold())]
    if query_column is None or data_config.text_column is not None or not (candidate_column or positive_columns):
        return None

    relevance_column = None
    if candidate_column:
        relevance_column = records.find_column(SCORE_COLUMNS, data_config.label_column)
        if not relevance_column and not positive_columns and len(records.columns) > 2:
            # One of the other columns may hold the relevance. This raises the error that asks the user which.
            records.find_label_column((), None, [query_column, candidate_column], "the relevance")
    return _RankingColumns(query_column, candidate_column, relevance_column, positive_columns, negative_columns)


def _sample_queries(records: Records, columns: _RankingColumns, data_config: DataConfig) -> dict[str, _Candidates]:
    """Draw queries in a random order, each with its candidates from all the rows in which it appears.

    The first pass over the rows keeps only a hash of each query, so that a large file is never held in memory.
    """

    def iter_rows_with_query() -> Iterator[tuple[str, str, Row]]:
        for location, row in records.iter_rows():
            if columns.query in row:
                yield cell_to_text(row[columns.query], location), location, row

    query_hashes = np.fromiter((compute_document_id(query) for query, _, _ in iter_rows_with_query()), dtype=int)
    shuffled_hashes = np.random.default_rng(data_config.seed).permutation(np.unique(query_hashes))
    max_queries = data_config.max_tokens // _MIN_TOKENS_PER_QUERY
    position_by_hash = {value: position for position, value in enumerate(shuffled_hashes[:max_queries].tolist())}

    queries: dict[str, _Candidates] = {}
    for query, location, row in iter_rows_with_query():
        if compute_document_id(query) in position_by_hash:
            queries.setdefault(query, {}).update(_parse_candidates(row, columns, location))
    shuffled_queries = sorted(queries, key=lambda query: position_by_hash[compute_document_id(query)])
    return {query: queries[query] for query in shuffled_queries}


def _parse_candidates(row: Row, columns: _RankingColumns, location: str) -> _Candidates:
    """Collect a row's candidates from all of its columns."""
    listed_cells = _get_cell_items(row, columns.candidates)
    relevance_cells = _get_cell_items(row, columns.relevance)
    if columns.relevance and len(listed_cells) != len(relevance_cells):
        raise InputError(f"There are {len(listed_cells)} documents and {len(relevance_cells)} labels at {location}.")

    candidates: _Candidates = {}
    # Where the positives have a column of their own, any other candidate is a negative.
    default_relevance = 0 if columns.positives else None
    for position, cell in enumerate(listed_cells):
        text = cell_to_text(cell, location)
        candidates[text] = parse_number(relevance_cells[position], location) if relevance_cells else default_relevance
    for column in columns.negatives:
        for cell in _get_cell_items(row, column):
            candidates[cell_to_text(cell, location)] = 0
    # The positives come last, since a list of candidates may include them too.
    for column in columns.positives:
        for cell in _get_cell_items(row, column):
            candidates[cell_to_text(cell, location)] = 1
    return candidates


def _get_cell_items(row: Row, column: str | None) -> list[Any]:
    """Return the items in a cell that holds a list of them, a single one, or nothing."""
    if column is None or column not in row:
        return []
    items = parse_list(row[column])
    return [row[column]] if items is None else items


def _add_sampled_negatives(queries: dict[str, _Candidates], seed: int) -> dict[str, _Candidates]:
    """Take every candidate as a positive, and give each query some of the other queries' candidates as negatives."""
    all_texts = list(dict.fromkeys(text for candidates in queries.values() for text in candidates))
    rng = np.random.default_rng(seed)
    extended_queries = {}
    for query, positives in queries.items():
        # Enough are drawn to allow for the query's own positives being among them.
        n_draws = min(len(all_texts), _N_SAMPLED_NEGATIVES + len(positives))
        drawn_texts = [all_texts[index] for index in rng.choice(len(all_texts), n_draws, replace=False)]
        negatives = [text for text in drawn_texts if text not in positives]

        candidates: _Candidates = dict.fromkeys(positives, 1)
        candidates.update(dict.fromkeys(negatives[:_N_SAMPLED_NEGATIVES], 0))
        extended_queries[query] = candidates
    return extended_queries


def _has_both_labels(candidates: _Candidates) -> bool:
    """Tell whether all the candidates are labelled, some as relevant and some as not."""
    return set(candidates.values()) == {0, 1}


def _can_rank(candidates: _Candidates, labelled: bool) -> bool:
    """Tell whether a query's candidates have a right order, or will once the base model has picked the best."""
    return _has_both_labels(candidates) if labelled else len(candidates) > 1


def _iter_query_examples(
    queries: dict[str, _Candidates], preprocessing: Preprocessing, data_config: DataConfig
) -> Iterator[list[Example]]:
    """Yield, for each query, an example of the query with each of its candidates."""
    for query, candidates in queries.items():
        group = []
        for text, relevance in candidates.items():
            example = make_text_example([query, text], PLACEHOLDER_LABEL, preprocessing, data_config)
            group.append(_set_relevance(example, relevance or 0))  # An unknown relevance is filled in later.
        yield group
