"""The notices about neural and sensor recordings."""

from enum import unique

from pentimento.common.notices import Wording

# Validation needs five trials that only the new decoder gets right. A gain of 20 points gives eight in this many.
TRIALS_TO_VALIDATE = 40


@unique
class Code(Wording):
    """What each notice says. Input that is ambiguous gets an `InputError`, and never a notice."""

    # What was left out or filled in
    NO_STIMULUS = "Trials that have no stimulus were left out: {counted_in} {about}."
    NO_RESPONSES = (
        "Trials whose responses are missing or were not validly recorded were left out: {counted_in} {about}."
    )
    UNFIT_SEGMENTS = (
        "On day {day}, some segments were left out because their labels do not match their frames: {segments}."
    )
    FEW_TRIALS = (
        "Some stimuli were left out on days when they had fewer than {least} trials, on that day or on the reference "
        "day: {about}."
    )
    NOT_COMPARED = "{n:Day|Days} {about} could not be compared with the reference: {reason}."
    FILLED_GAPS = "Missing responses ({gaps:,} in all) were filled with their channel's mean on that day."

    # What the scores mean
    MISSING_NEURONS = (
        "Some channels are missing on some days, so each pair of days uses the channels that both have. If undetected "
        "cells were in fact silent, the loss may be far larger. To count them as silent, give --undetected silent "
        "(undetected='silent')."
    )
    SILENT_NEURONS = (
        "Some channels are constant for a whole day, and were treated as silent: {about}. "
        "If they were not recorded on that day, leave their values empty."
    )
    SORTED_TRIALS = (
        "Trials of the same stimulus come in long runs. If the table was sorted, restore the order of time. If the "
        "stimuli were really presented in blocks, slow changes within a day can be mistaken for a stimulus code."
    )
    SCALING_MATTERS = (
        "The channels' standard deviations differ {ratio:,.0f}-fold, which affects the scores. With --scale-channels "
        "(scale_channels=True), the reference day scores {scaled[0]} instead of {plain[0]}, and day {day} scores "
        "{scaled[1]} instead of {plain[1]}."
    )
    NEAR_CHANCE = "The reference day scores {scores[0]} and chance is {scores[1]}, so there was little to lose."

    # Decoders
    TOO_FEW_TO_CHECK = (
        "{n:Day|Days} {about} {n:has|have} too few labelled trials to validate a new decoder, so the reference decoder "
        f"is saved. Label about {TRIALS_TO_VALIDATE} trials a day besides those that --exemplars takes, with every "
        "stimulus among them. Or accept the risk with --allow-unchecked (allow_unchecked=True)."
    )
    OTHER_SCALE = "{reason} The predictions are probably wrong."
    NO_PREDICTION = (
        "Trials whose responses are missing or were not validly recorded have no prediction: {counted_in} {about}."
    )
