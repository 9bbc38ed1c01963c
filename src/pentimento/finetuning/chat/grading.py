"""Grade a response against the reference answers of its question."""

from collections.abc import Sequence

from pentimento.finetuning.chat.matching import normalised_words
from pentimento.finetuning.data.questions import RESULT_MARKER, Question


def is_correct(response: str, question: Question) -> bool:
    """Tell whether a response is right, for a question that has answers and no choices."""
    if not question.is_worked:
        return contains_answer(response, question.answers)
    results = [answer.rpartition(RESULT_MARKER)[2].strip() for answer in question.answers]
    return any(final_number_is(response, result) for result in results)


def contains_answer(response: str, answers: Sequence[str]) -> bool:
    """Tell whether a response holds a short answer or any of its aliases, as whole words."""
    response_words = normalised_words(response)

    def matches(answer: str) -> bool:
        answer_words = normalised_words(answer)
        if not answer_words:  # The answer is only punctuation.
            return answer in response
        return f" {' '.join(answer_words)} " in f" {' '.join(response_words)} "

    return any(map(matches, answers))


def final_number_is(response: str, answer: str) -> bool:
    """Tell whether the result of a response is the number `answer`."""
    numbers = [word for word in normalised_words(response) if word[-1].isdigit()]
    return numbers[-1:] == normalised_words(answer)
