"""The notices about neural and sensor recordings."""

from enum import unique

from pentimento.common.notices import Wording


@unique
class Code(Wording):
    """What each notice says. Input that is ambiguous gets an `InputError`, and never a notice."""

    # What was left out or filled in
    NO_STIMULUS = "Left out for having no stimulus: {counted_in} {about}."
    NO_RESPONSES = "Left out because responses are missing, or were not validly recorded: {counted_in} {about}."
    UNFIT_SEGMENTS = "On day {day}, these segments' labels do not fit their frames, and were left out: {segments}."
    FEW_TRIALS = "Left out on some days, for having under {least} trials on that day or the reference: {about}."
    NOT_COMPARED = "Day {about} could not be compared with the reference: {reason}."
    FILLED_GAPS = "Missing responses filled with that channel's mean on that day: {gaps:,}."

    # What the scores mean
    MISSING_NEURONS = (
        "Some channels are missing on some days, so each pair of days uses those that both have. If an undetected "
        "cell was silent, the loss may be far larger: give --undetected silent (undetected='silent')."
    )
    SILENT_NEURONS = (
        "Constant for a whole day, and taken as silent: {about}. "
        "If they were not recorded that day, leave their cells empty."
    )
    SORTED_TRIALS = (
        "Trials of one stimulus come in long runs. If the table was sorted, restore the order of time. "
        "If they were shown so, slow changes within a day can pass for a stimulus code."
    )
    SCALING_MATTERS = (
        "The channels' spreads differ {ratio:,.0f}-fold, and that matters. With --scale-channels (scale_channels=True) "
        "the reference day scores {scaled[0]} in place of {plain[0]}, and day {day} {scaled[1]} in place of {plain[1]}."
    )
    NEAR_CHANCE = "The reference day scores {scores[0]} and chance is {scores[1]}: there was little to lose."

    # Decoders
    TOO_FEW_TO_CHECK = (
        "Day {about} has too few labelled trials to check a new decoder, so the old one is saved. Label more trials "
        "of every stimulus, or accept the risk with --allow-unchecked (allow_unchecked=True)."
    )
    NO_PREDICTION = "No prediction, because responses are missing or were not validly recorded: {counted_in} {about}."
