"""Reading data for a causal language model. Text is cut into windows, and a response always stays with its prompt."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pentimento.common import InputError, prefix_errors
from pentimento.common.text import TextFile
from pentimento.finetuning.data.conversations import (
    CHAT_IMAGE_COLUMNS,
    PROMPT_COLUMNS,
    Completion,
    Conversation,
    RowParser,
)
from pentimento.finetuning.data.corpus import IGNORE_INDEX, IMAGE_TOKEN_KEY, Corpus, Example, take_within_budget
from pentimento.finetuning.data.formats import is_text_file, stream_text_chunks
from pentimento.finetuning.data.images import find_image_tokens
from pentimento.finetuning.data.options import DataConfig, Preprocessing
from pentimento.finetuning.data.records import (
    CHAT_COLUMNS,
    PROMPT_PART_COLUMNS,
    PROMPT_RESPONSE_COLUMNS,
    TEXT_COLUMNS,
    Records,
    cell_to_text,
    compute_document_id,
)
from pentimento.finetuning.data.sources import Row, Source, get_base_folder
from pentimento.finetuning.data.template import ChatTemplate, TokenizedChat
from pentimento.finetuning.notices import Code

# A text file of up to this many bytes is tokenized whole. Of a larger one, only the chunks that are sampled are.
MAX_SMALL_FILE_BYTES = 1_000_000

# The most characters of a text file that go to the tokenizer in one call, which bounds the memory that it takes.
_TOKENIZER_BLOCK_LENGTH = 250_000

# While other documents are waiting, none gets more than one in this many of the tokens. Intervals come from resampling
# documents, so many short excerpts say more than a few long ones.
_MIN_DOCUMENTS = 48

# In the unpaired preference data of TRL and LLaMA-Factory, false in one of these columns marks a bad response.
_DESIRABILITY_COLUMNS = ("label", "kto_tag")

# This token stands in for the response to a prompt that has none, until the base model has generated one.
_PLACEHOLDER_TOKEN_ID = 0


def read_language_data(source: Source, name: str, preprocessing: Preprocessing, data_config: DataConfig) -> Corpus:
    """Read a random sample of at most `data_config.max_tokens` tokens for a causal language model.

    If the source holds conversations and none has a response, the corpus holds their prompts and is marked as having
    no labels.
    """
    if isinstance(source, Path) and is_text_file(source):
        return _read_text_file(source, name, preprocessing.processor, data_config)

    template = ChatTemplate(preprocessing.processor, preprocessing.load_media_processor)
    folder = get_base_folder(source)
    records = Records.read(source, name, [data_config.text_column])
    builder = _CorpusBuilder(records, template, data_config, folder)
    corpus = builder.build()
    if len(corpus) > 0 or not builder.saw_prompt_without_response:
        return corpus

    # Start again with fresh records, without the notice that these rows were left out.
    records = Records.read(source, name, [data_config.text_column])
    records.add_notice(Code.LABELLED_BY_OLD_MODEL, [name])
    prompts = _CorpusBuilder(records, template, data_config, folder, prompts_only=True).build()
    return replace(prompts, has_labels=False)


def make_example(ids: list[int], document: int, scored: Sequence[bool] | None = None) -> Example:
    """Make an example in which the target at each position is the next token.

    Args:
        ids: The token ids.
        document: The id of the document that they come from.
        scored: For each token, whether the model is scored on predicting it. By default, all tokens are scored. The
            first never is, since nothing comes before it.
    """
    labels = ids
    if scored is not None:
        labels = [token_id if scored[position] else IGNORE_INDEX for position, token_id in enumerate(ids)]
    targets = torch.tensor([*labels[1:], IGNORE_INDEX])

    inputs: dict[str, Any] = {"input_ids": torch.tensor(ids)}
    image_token = next(find_image_tokens(ids), None)
    if image_token is not None:
        inputs[IMAGE_TOKEN_KEY] = image_token
    return Example(inputs, targets, document)


# Plain text


@dataclass(frozen=True)
class _TextSplitter:
    """A tokenizer that cuts text into windows of `window_length` tokens, which do not overlap."""

    tokenizer: Any
    window_length: int

    @cached_property
    def bos_ids(self) -> list[int]:
        """The special token that the tokenizer puts before every text, as a list that is empty if there is none."""
        first_ids = self.tokenizer("a")["input_ids"][:1]
        is_special = bool(first_ids) and first_ids[0] in self.tokenizer.all_special_ids
        # The unknown token is special too, and "a" may not be in the vocabulary.
        if is_special and first_ids != self._encode_without_special_tokens("a")[:1]:
            return first_ids
        return []

    def split(self, text: str) -> list[Example]:
        """Tokenize one document, and return an example for each window. The first token of a window is not scored."""
        token_ids = self.tokenizer(text, verbose=False)["input_ids"][len(self.bos_ids) :]
        stride = self.window_length - len(self.bos_ids)
        document = compute_document_id(text)
        examples = []
        for start in range(0, len(token_ids), stride):
            # Every window begins with the special token, since a model that was trained with it is lost without.
            window = self.bos_ids + token_ids[start : start + stride]
            if len(window) > 1:
                examples.append(make_example(window, document))
        return examples

    def estimate_window_characters(self, sample: str) -> int:
        """Estimate how many characters of a text like `sample` fit into one window."""
        n_tokens = max(len(self._encode_without_special_tokens(sample)), 1)
        return max(len(sample) * (self.window_length - 1) // n_tokens, 2)

    def _encode_without_special_tokens(self, text: str) -> list[int]:
        """Tokenize `text` alone."""
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def _read_text_file(path: Path, name: str, tokenizer: Any, data_config: DataConfig) -> Corpus:
    """Sample windows uniformly from all of a plain text file. Each window counts as a document."""
    file = TextFile.detect_unicode(path)
    splitter = _TextSplitter(tokenizer, data_config.context)
    if path.stat().st_size > MAX_SMALL_FILE_BYTES:
        windows = _shuffle_large_file(file, name, splitter, data_config.seed)
    else:
        windows = _shuffle_small_file(file, splitter, data_config.seed)
    return Corpus(name, take_within_budget(data_config.max_tokens, windows))


def _shuffle_small_file(file: TextFile, splitter: _TextSplitter, seed: int) -> Iterator[Example]:
    """Tokenize a whole file, and yield its windows in a random order."""
    rng = np.random.default_rng(seed)
    text = cell_to_text(file.head, "the file")  # The head of a small file is all of it.
    windows = []
    for start in rng.permutation(range(0, len(text), _TOKENIZER_BLOCK_LENGTH)):
        windows += splitter.split(text[start : start + _TOKENIZER_BLOCK_LENGTH])
    for index in rng.permutation(len(windows)):
        window = windows[index]
        document = compute_document_id(window.inputs["input_ids"].numpy().tobytes())
        yield window._replace(document=document)


def _shuffle_large_file(file: TextFile, name: str, splitter: _TextSplitter, seed: int) -> Iterator[Example]:
    """Cut a file into chunks of about one window, and tokenize them one at a time in a random order."""
    chunk_length = splitter.estimate_window_characters(file.head[:_TOKENIZER_BLOCK_LENGTH])
    chunks = Records(stream_text_chunks(file, chunk_length), name)
    for _, row in chunks.iter_shuffled(["text"], seed):
        yield from splitter.split(row["text"])


# Rows


class _CorpusBuilder:
    """A builder of one corpus from rows, each of which may be a text, a conversation, a completion or token ids.

    Args:
        records: The rows. Notices about what was truncated or left out are added to it.
        template: The model's chat template, with its tokenizer.
        data_config: The user's options.
        folder: The folder to which the paths of images are relative.
        prompts_only: Whether to read each conversation as a prompt, with a placeholder token for its response.

    Attributes:
        saw_prompt_without_response: Whether some sampled conversation had no turn of the assistant.
    """

    def __init__(
        self,
        records: Records,
        template: ChatTemplate,
        data_config: DataConfig,
        folder: Path,
        *,
        prompts_only: bool = False,
    ) -> None:
        self._records = records
        self._template = template
        self._tokenizer = template.tokenizer
        self._config = data_config
        self._folder = folder
        self._prompts_only = prompts_only
        self._splitter = _TextSplitter(template.tokenizer, data_config.context)
        self._structured_columns = self._find_structured_columns()
        self._text_column = self._find_text_column()

        # These are updated as rows are tokenized.
        self.saw_prompt_without_response = False
        self._saw_prompt = False
        self._stop_token_ids: set[int | None] = set()
        self._n_truncated = 0
        self._n_unscored = 0

    def build(self) -> Corpus:
        """Sample and tokenize rows until the token budget is used up."""
        examples = take_within_budget(self._config.max_tokens, self._iter_examples())
        if self._n_truncated:
            self._records.add_notice(Code.CUT_SHORT, count=self._n_truncated, longest=self._config.max_length)
        self._records.report_skipped_rows(self._n_unscored, "they have no response within the context")

        has_prompts = self._saw_prompt
        if not has_prompts and self._contains_rendered_chat(examples):
            has_prompts = True
            self._stop_token_ids.add(self._template.end_of_turn_token_id)
        stop_token_ids = sorted(token_id for token_id in self._stop_token_ids if token_id is not None)
        return Corpus(
            self._records.name,
            examples,
            has_prompts=has_prompts,
            stop_token_ids=stop_token_ids,
            notices=self._records.notices,
        )

    def _find_structured_columns(self) -> list[str]:
        """Find the columns that make a row more than plain text."""
        records = self._records
        requested = self._config.text_column
        if requested is not None:
            # A column that the user names is the only one that is read.
            return [str(records.find_column([], requested))] if requested.casefold() in CHAT_COLUMNS else []

        columns: list[str | None] = []
        for candidate in PROMPT_RESPONSE_COLUMNS:
            columns += records.find_column_pair([candidate]) or ()
        has_images = (
            self._template.load_media_processor is not None and records.find_column(CHAT_IMAGE_COLUMNS) is not None
        )
        if has_images and not columns and records.find_column(TEXT_COLUMNS) is None:
            # These are questions about images, without responses.
            columns.append(records.find_column(PROMPT_COLUMNS))
        for name in (*CHAT_COLUMNS, "chosen", "input_ids"):
            columns.append(records.find_column([name]))
        return [column for column in columns if column is not None]

    def _find_text_column(self) -> str | None:
        """Find the column of plain text. It is optional if the data has structured columns."""
        if self._structured_columns:
            return self._records.find_column(TEXT_COLUMNS, self._config.text_column)
        return self._records.find_text_column(self._config.text_column)

    def _iter_examples(self) -> Iterator[Example]:
        """Yield the first few windows of each row in a random order, and only then the rest of the long rows."""
        columns = list(self._structured_columns)
        if self._text_column:
            columns.append(self._text_column)
        max_windows_per_row = max(self._config.max_tokens // _MIN_DOCUMENTS // self._config.context, 1)

        deferred = []
        for location, row in self._records.iter_shuffled(columns, self._config.seed):
            examples = self._read_row(row, location)
            yield from examples[:max_windows_per_row]
            deferred += examples[max_windows_per_row:]
        yield from deferred

    def _read_row(self, row: Row, location: str) -> list[Example]:
        """Turn one row into examples, according to the columns that it fills."""
        if row.keys().isdisjoint(self._structured_columns):
            return self._read_text_row(row, location)
        if "input_ids" in row and self._config.text_column is None:
            return self._truncate_to_example(_parse_tokenized_row(row, location))
        return self._read_prompt_row(row, location)

    def _read_text_row(self, row: Row, location: str) -> list[Example]:
        """Cut the plain text of a row into windows."""
        assert self._text_column is not None  # The row was sampled, and it fills no structured column.
        if self._config.text_column is None:
            self._records.check_unread_columns(row.keys() - {self._text_column}, self._config.ignore_columns)
        text = cell_to_text(row[self._text_column], location)
        if self._config.end_token:
            return self._splitter.split(self._append_eos(text))
        windows = self._splitter.split(text)
        if windows:
            windows[-1] = windows[-1]._replace(ends_text=True)
        return windows

    def _read_prompt_row(self, row: Row, location: str) -> list[Example]:
        """Turn a row that holds a conversation or a completion into one example, or none if nothing is scored."""
        parser = RowParser(row, location, self._template.source, self._folder)
        parsed = parser.parse({column.casefold() for column in self._records.columns})
        if any(str(parser.unread.get(column)).lower() == "false" for column in _DESIRABILITY_COLUMNS):
            return []

        with prefix_errors(location.capitalize()):
            tokenized = self._tokenize(parsed)
        self._check_unread_cells(parser.unread, tokenized)
        self._saw_prompt = True
        return [
            example._replace(origin=parsed, rejected=self._read_rejected(row, location, example.document))
            for example in self._truncate_to_example(tokenized)
        ]

    def _read_rejected(self, row: Row, location: str, document: int) -> Example | None:
        """Read a preference pair's other response. One that cannot be scored leaves just a row with a response."""
        cells = {column.casefold(): cell for column, cell in row.items()}
        if "chosen" not in cells or "rejected" not in cells:
            return None
        swapped = cells | {"chosen": cells["rejected"], "rejected": cells["chosen"]}
        try:
            parsed = RowParser(swapped, location, self._template.source, self._folder).parse(set(swapped))
            tokenized = self._tokenize(parsed)
        except InputError:
            return None
        if len(tokenized.input_ids) > self._config.max_length or not any(tokenized.loss_mask[1:]):
            return None
        return make_example(tokenized.input_ids, document, tokenized.loss_mask)._replace(origin=parsed)

    def _tokenize(self, parsed: Conversation | Completion) -> TokenizedChat:
        if isinstance(parsed, Conversation):
            return self._tokenize_conversation(parsed)
        return self._tokenize_completion(parsed)

    def _tokenize_conversation(self, conversation: Conversation) -> TokenizedChat:
        """Tokenize a conversation, and add a notice for each part of it that the chat template ignores."""
        if self._prompts_only:
            prompt_ids = self._template.tokenize_prompt(conversation)
            return TokenizedChat.from_prompt(prompt_ids, [*prompt_ids, _PLACEHOLDER_TOKEN_ID])

        if all(message["role"] != "assistant" for message in conversation.messages):
            self.saw_prompt_without_response = True
        tokenized = self._template.tokenize(conversation, score_all=self._config.score == "all")
        for part in self._template.find_ignored_parts(conversation):
            self._records.add_notice(Code.LEFT_OUT_BY_TEMPLATE, [part])
        self._stop_token_ids.add(self._template.end_of_turn_token_id)
        return tokenized

    def _tokenize_completion(self, completion: Completion) -> TokenizedChat:
        """Tokenize a completion. As in TRL, it ends with the end-of-sequence token, unless the user turned that off."""
        response = completion.response
        if self._config.end_token is not False:
            response = self._append_eos(response)
        texts = [completion.prompt, completion.prompt + response]
        prompt_ids, input_ids = self._tokenizer(texts, verbose=False)["input_ids"]
        if self._config.score == "all":
            return TokenizedChat(input_ids, [True] * len(input_ids))
        return TokenizedChat.from_prompt(prompt_ids, input_ids)

    def _append_eos(self, text: str) -> str:
        """Append the end-of-sequence token unless `text` ends with it, and record it as a stop token."""
        self._stop_token_ids.add(self._tokenizer.eos_token_id)
        eos_token = self._tokenizer.eos_token or ""
        return text.removesuffix(eos_token) + eos_token

    def _check_unread_cells(self, unread: Row, tokenized: TokenizedChat) -> None:
        """Raise an `InputError` if a cell that belongs in a prompt was not read, unless it only repeats what was."""
        if not unread:
            return
        text = self._tokenizer.decode(tokenized.input_ids)
        missing_columns = []
        for column, cell in unread.items():
            is_repeated = isinstance(cell, str) and cell.strip() in text
            if not is_repeated:
                missing_columns.append(column)
        self._records.check_unread_columns(missing_columns, self._config.ignore_columns, PROMPT_PART_COLUMNS)

    def _truncate_to_example(self, tokenized: TokenizedChat) -> list[Example]:
        """Make one example of a sequence, of which the start is kept if it is too long, as in a trainer.

        Returns:
            A list of that example. It is empty if no scored token is left, or if the cut removes part of an image.
        """
        max_length = self._config.max_length
        input_ids = tokenized.input_ids[:max_length]
        loss_mask = tokenized.loss_mask[:max_length]
        removed_ids = tokenized.input_ids[max_length:]
        if removed_ids:
            self._n_truncated += 1

        image_tokens = list(find_image_tokens(tokenized.input_ids))
        cuts_an_image = any(image_token in removed_ids for image_token in image_tokens)
        if cuts_an_image or not any(loss_mask[1:]):
            self._n_unscored += 1
            return []

        # Different images of one size have the same tokens, so the images are part of the document's id.
        image_urls = [url for image_token in image_tokens for url in image_token.images]
        document = compute_document_id(np.array(tokenized.input_ids).tobytes(), *image_urls)
        return [make_example(input_ids, document, loss_mask)]

    def _contains_rendered_chat(self, examples: Iterable[Example]) -> bool:
        """Return whether some example is text that went through the chat template before it was stored."""
        try:
            marker = self._template.assistant_prefix.strip()
        except InputError:  # The model has no chat template that can be used.
            return False
        if not marker:
            return False
        return any(marker in self._tokenizer.decode(example.inputs["input_ids"]) for example in examples)


def _parse_tokenized_row(row: Row, location: str) -> TokenizedChat:
    """Parse a row of `input_ids`, as a trainer takes it. Its `labels`, or else TRL's masks, say what is scored."""
    message = f"At {location}, input_ids must be a list of token ids, as long as any labels or mask."
    try:
        input_ids = np.asarray(row["input_ids"])
        attention_mask = np.asarray(row.get("attention_mask", np.ones(input_ids.shape))) != 0
        masks = [attention_mask, *_parse_loss_masks(row)]
    except ValueError as error:  # A cell holds lists of different lengths.
        raise InputError(message) from error

    are_token_ids = input_ids.ndim == 1 and input_ids.dtype.kind in "iu" and input_ids.min() >= 0
    if not are_token_ids or any(mask.shape != input_ids.shape for mask in masks):
        raise InputError(message)
    loss_mask = np.all(masks, axis=0)
    return TokenizedChat(input_ids[attention_mask].tolist(), loss_mask[attention_mask].tolist())


def _parse_loss_masks(row: Row) -> list[np.ndarray]:
    """Return the boolean masks of a tokenized row. A token is scored if all of them are true."""
    if "labels" in row:
        return [np.asarray(row["labels"]) != IGNORE_INDEX]
    return [np.asarray(row[column]) != 0 for column in ("completion_mask", "assistant_masks") if column in row]
