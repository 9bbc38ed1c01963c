"""The notices about Hugging Face models and their data."""

from enum import unique

from pentimento.core.notices import Wording


@unique
class Code(Wording):
    """What each notice says."""

    LATEST_CHECKPOINT = "{name} holds a Trainer's checkpoints, and the latest was taken: {chosen}."
    BASE_NOT_FOUND = (
        "{name} is an adapter for {base!r}, which cannot be found, so it was applied to the weights of the old model. "
        "If it was trained on others, its figures are wrong."
    )
    VOCABULARY_GREW = (
        "The vocabulary grew by {count:,} tokens. Old data is cut by the old tokenizer. New data is cut by the new "
        "one, and to read it the old model borrows the new tokens' embeddings."
    )
    OTHER_CLASSES = (
        "The fine-tuned head has other classes than the old one, so on old data the old head stands in for it. "
        "On new data, 'before' is the old network under the new head."
    )
    OTHER_KIND = (
        "The {before} became a {after}, so on old data its old head is put on the fine-tuned network. "
        "On new data, 'before' is the old network under the new head."
    )
    LABELLED_BY_OLD_MODEL = (
        "{about} {n:has|have} no labels, so the old model's answers were taken as right. Scores there say how far a "
        "model agrees with the old one."
    )
    BELOW_CONSTANT = (
        "On {about} the old model does worse than a constant answer, so its scores are not on the labels' scale. "
        "For a reranker, give relevance as 0 or 1."
    )
    NEGATIVES_DRAWN = "{data!r} has no negatives, so each query got {count} of the others' documents, which is easy."
    NOTHING_TO_RANK = "{count:,} queries of {data!r} are left out, since they lack a relevant document or another."
    LONG_CLIPS = "{count:,} clips of {data!r} are left out, since they are longer than {seconds:g} seconds."
    LANGUAGE_HEARD = (
        "{about} {n:names|name} no language, and the old model hears {language!r}, so that was taken. If it is wrong, "
        "add a column language."
    )
    OWN_TRANSCRIPTS = (
        "On {about} the loss is that of the old model's own transcripts, and the word error rate is against yours."
    )
    WORSE_TEXTS = "On {about} the repair's {unit} is worse than the fine-tuned model's, though it was chosen by loss."
    KEPT_LESS_IN_TEXTS = "In {unit} the repair keeps {kept:.0%} of the gain, not {keep:.0%}. It was chosen by loss."
    CLASSES_ASSUMED = (
        "{name} brings a head of its own, and no config.json that names its classes, so they were taken to be the old "
        "ones. If they are others, save the model's config in its folder."
    )
    QUANTISED_BASE = (
        "{name} was trained on the quantised {base!r}, and is applied here to the old model's full weights, as when "
        "it is merged. Served on the quantised base, it may score a little otherwise. To stay quantised, give that "
        "base as the old model."
    )
    ON_QUANTISED = "{name} names the base {base!r}, and is applied here to the old model's quantised weights."
    ROWS_GUESSED = (
        "{name} adds tokens, and holds embeddings only for those that it trained. Any others were set to the mean."
    )
    UNREAD_COLUMNS = "The {n:column|columns} {about} of {data!r} {n:is|are} not given to the model."
    OTHER_ROWS = "{count:,} rows of {data!r} are left out, since they have none of the columns read, but {about}."
    LABEL_ALONE = "Rows of {data!r} that have a label and no text are left out."
    UNDESIRABLE = "Rows of {data!r} whose answer is labelled as undesirable are left out."
    NO_ANSWER = "{count:,} of the rows drawn from {data!r} are left out, since they have no answer within the context."
    CUT_SHORT = "{count:,} of the rows drawn from {data!r} were cut short at {longest:,} tokens. See --context."
    LEFT_OUT_BY_TEMPLATE = "The model's chat template leaves out the {about} of {data!r}."
    NAMES_OR_NUMBERS = (
        "The labels of {data!r} could be the classes' names or their numbers from 0, and were taken as names. "
        "If they are numbers, replace them by the names."
    )
    END_TOKEN_LEARNED = (
        "The fine-tuned model has learned to end the rows of {about}, so their end token was kept and scored too. "
        "--no-end-token leaves it out."
    )
    POOLING_ASSUMED = "Neither checkpoint says how it pools tokens, so their mean was taken, and compared by cosine."
    LOSS_ALONE = (
        "{about} holds prompts with answers, but the old model is not a chat model, so only loss is measured. "
        "--questions scores answers too."
    )
    FEW_RIGHT = (
        "The old model gets under a tenth of {about} right, so they say little about forgetting. Of its answers, "
        "{cut:.0%} were cut short at {limit:,} tokens. See answers.csv, and --answer-tokens."
    )
    NO_ANSWER_COLUMN = (
        "None of the columns {about} of {data!r} is called answer, so answers were held against the old model's."
    )
    GAIN_UNKNOWN = "The old model lacks tokens of the new data, so the gain is given only with --old-data."
    CHAT_MODEL_ON_TEXT = (
        "The old model is a chat model, and {about} is plain text. So the repair follows loss on text, which need not "
        "restore answers. Check them with --questions, or diagnose the repaired model."
    )
    STILL_FORMED = (
        "The repaired model still gives {count} of {total} answers in the new data's form. Look at them in the report. "
        "A lower --keep (keep=) may leave fewer."
    )
    KEPT_WITHIN_NOISE = (
        "No candidate surely keeps {keep:.0%} of the gain, so one was taken that falls short by no more than noise. "
        "Test the new task on rows that training has not seen."
    )
    WORSE_ANSWERS = "On {about}, which the choice had not seen, the repair answers worse than the fine-tuned model."
    NO_ADAPTER = "The repair was saved as a merged model only, and not as an adapter. {reason}"
    LARGE_ADAPTER = (
        "The adapter holds {count:,} layers whole, since their change is not of a low rank, as after DoRA. "
        "The merged model may suit you better."
    )
    FEW_TOKENS = (
        "{about} {n:has|have} under {enough:,} scored tokens or examples, which is few to fit a map on. Some "
        "misalignment is then counted as forgotten."
    )
    FEW_PER_CLASS = "{about} {n:has|have} under 15 examples a class, so the probes are weak, and the parts uncertain."
    NOT_MEASURED = "Forgetting was not measured at step {step}. {reason}"
    SAMPLES_OF_ANOTHER_RUN = (
        "{file} was written for another model, seed or training data, and has been edited since, so it is used as it "
        "is. Move it away to have samples written for this run."
    )
    SAMPLES_CHANGED = "The samples or the old data are not those with which the checkpoint was trained."
    NO_NEAR_SAMPLES = (
        "No chat requests were found in new data, so the samples are general conversations alone. Those protect "
        "requests that look like the new data much less."
    )
    DRIFT_EXCEEDED = (
        "Drift ended at {drift:.2f}, clearly above the {allowed:g} that was allowed. Lower the learning "
        "rate, train for more steps, or repair the saved model."
    )
    NO_BLOCKS = "The view by block is left out. {reason}"
    BLOCKS_INEXACT = (
        "On {about} the blocks' shares miss the whole change by over a tenth, since the loss is not smooth between "
        "the two models or running statistics changed. Take them as a rough guide."
    )
    NOTHING_BETTER = (
        "No candidate clearly forgets less than the fine-tuned model while it keeps {keep:.0%} of the gain. "
        "A lower --keep (keep=), or more data, may find one."
    )
    WORSE_ON_OLD = (
        "On the documents of {about} that the choice had not seen, the repair is worse than the fine-tuned model."
    )
    KEPT_LESS = (
        "On documents that the choice had not seen, the repair keeps {kept:.1%} of the gain, not {keep:.1%}. "
        "Rows that it was trained on favour the fine-tuned model. More data (--max-tokens) makes the choice surer."
    )
    NO_CLEAR_GAIN = (
        "The fine-tuned model is not clearly better than the old one on the new data, so there was little to keep. "
        "Check that this is the data that it was tuned on, and that the old checkpoint comes first."
    )
