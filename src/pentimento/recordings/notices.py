"""The notices about neural and sensor recordings."""

from enum import unique

from pentimento.core.notices import Wording


@unique
class Code(Wording):
    """What each notice says."""

    NOT_A_NEURON = "Not used as a neuron, since it {reason}: {about}."
    DOUBTFUL_NEURON = (
        "Used as neurons, though their names suggest otherwise: {about}. "
        "Leave out any that are not, with --ignore-columns."
    )
    NO_STIMULUS = "Left out for having no stimulus: {counted_in} {about}."
    NO_RESPONSES = "Left out for having no responses: {counted_in} {about}."
    CASE_DIFFERS = "Kept apart in column {column!r}, though only their case differs: {about}."
    UNLABELLED_TRIALS = (
        "Rows with no stimulus were taken as their day's unlabelled trials: {count:,}. Delete any that are not trials."
    )
    LOOKS_LONG = (
        "Column {column!r} looks like the channel of a table in long format. If it is, give --channel-column and "
        "--response-column."
    )
    ORDER_OF_APPEARANCE = "The sessions are not numbers or dates, so they are in order of appearance: {about}."
    ORDER_IN_DOUBT = (
        "The days are in order of their values: {about}. As dates with the day or the month first they would not be. "
        "Write them as YYYY-MM-DD."
    )
    SESSIONS_APART = "The times of day show more than one session on {about}. They are kept apart."
    SESSIONS_MERGED = "The trials of {about} have long pauses between them, and were taken as one session a day."
    UNMAPPED_CELLS = "Some cells of {about} are not in the cell map, and were left out. Check that it is their map."
    CELLS_BY_NUMBER = (
        "Cells with the same number in each file were taken to be the same cell. If they were found anew each day, "
        "that is wrong: give --cell-map (cell_map=)."
    )
    FEW_TRIALS = "Left out on some days, for having under {least} trials on that day or the reference: {about}."
    FEWER_BLOCKS = "There are too few trials for {asked} blocks of time, so {blocks} were used, on day {about:3}."
    NOT_COMPARED = "Day {about} could not be compared with the reference: {reason}."
    SORTED_TRIALS = (
        "Trials of one stimulus come in long runs. If the table was sorted, restore the order of time. "
        "If they were shown so, slow changes within a day can pass for a stimulus code."
    )
    MISSING_NEURONS = (
        "Some channels are missing on some days, so each pair of days uses those that both have. If an undetected "
        "cell was silent, the loss may be far larger: give --undetected silent (undetected='silent')."
    )
    FILLED_GAPS = "Missing responses filled with that neuron's mean on that day: {gaps}."
    SILENT_NEURONS = (
        "Constant for a whole day, and taken as silent: {about}. "
        "If they were not recorded that day, leave their cells empty."
    )
    SCALING_MATTERS = (
        "The channels' spreads differ {ratio:,.0f}-fold, and that matters. With --scale-channels (scale_channels=True) "
        "the reference day scores {scaled[0]} in place of {plain[0]}, and day {day} {scaled[1]} in place of {plain[1]}."
    )
    NO_MATRIX = "The day-by-day matrix would take {fits:,} more fits, and is left out. --matrix (matrix=True) gives it."
    NEAR_CHANCE = "The reference day scores {scores[0]} and chance is {scores[1]}: there was little to lose."
    CONTROL_FAILED = (
        "Rigid change and deformation are given only as their sum on day {about:3}. These stimuli cannot part them: "
        "after a known rotation of the reference day, aligning does not win back the {needed:.0%} that is needed."
    )
    UNRELATED_LAYOUT = (
        "Rigid change and deformation are given only as their sum on day {about}, where the stimuli's layout is not "
        "shown to match the reference day's better than a shuffled one does (p > {p})."
    )
    DECODER_KEPT = "Recalibrating did not help on day {about}, so the reference day's decoder is saved in its place."
    DECODER_UNCHECKED = (
        "Day {about} has no labelled trials to spare, so its new decoder could not be scored, and may be worse than "
        "the old one. Test it before you rely on it."
    )
    DECODER_NARROWED = "The decoder of day {about} answers only with the stimuli that both it and the reference have."
    DAY_UNKNOWN = (
        "These trials do not say which day they are of, so the latest decoder was used, that of day {latest!r}. "
        "Choose with --day (day=)."
    )
    OTHER_SUBJECT = "This file is of subject {subject!r}, and the decoder was made for {known!r}."
    NOT_MAPPED = (
        "The decoder's channels are the rows of a cell map, and these trials are not known to have gone through it. "
        "If they have their day's own numbers, the answers are wrong: give the map to trial_table."
    )
    MAPPED = "These trials went through a cell map, and those of the repair did not, so their cells may differ."
    GAPS_IN_NEW = "Missing responses filled with that channel's mean on the decoder's day: {gaps:,}."
    MAP_DAYS = "The cell map has {days} days. By the counts of cells, {n:column|columns} {about} {n:was|were} taken."
    SQUARE_MATRIX = (
        "The responses of {about} are square, and no other day shows which axis has the cells. They were taken as "
        "(trials, cells). If that is wrong, transpose them."
    )
    TIME_AXIS_ASSUMED = "Each trial of {about} was taken as (cells, time), with {cells} cells, and averaged over time."
    UNFIT_SEGMENTS = "On day {day}, these segments' labels do not fit their frames, and were left out: {segments}."
    UNEVEN_FRAMES = "On day {about}, labels and frames differ in number by one or two, and are paired from the start."
    LATEST_DECODER = "There is no decoder for day {about}, so that of day {latest!r} was used."
