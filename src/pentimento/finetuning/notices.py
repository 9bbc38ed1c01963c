"""The notices about Hugging Face models and their data. Each says how to read a result that is right."""

from enum import unique

from pentimento.common.notices import Wording


@unique
class Code(Wording):
    """What each notice says."""

    # What was scored
    NEW_HEAD = (
        "The fine-tuned model has another head than the base model, so on old data the base model's head stands in "
        "for it. On new data, 'before' is the base model under the new head."
    )
    LABELLED_BY_OLD_MODEL = (
        "{about} {n:has|have} no labels, so the base model's predictions were used as labels. Scores there say how "
        "far a model agrees with the base model."
    )
    NEGATIVES_DRAWN = "{data!r} has no negatives, so each query got {count} of the others' documents, which is easy."
    ROWS_LEFT_OUT = "{count:,} of the rows drawn from {data!r} are left out, since {reason}."
    CUT_SHORT = "{count:,} of the rows drawn from {data!r} were cut short at {longest:,} tokens. See --context."
    LEFT_OUT_BY_TEMPLATE = "The model's chat template leaves out the {about} of {data!r}."
    NO_STOP_TOKEN = (
        "The generation config of {model} lacks the token that ends its turn, so generate runs on past it. Add "
        "{token_id} to eos_token_id in its generation_config.json."
    )
    TASK_WITHOUT_THINKING = (
        "The new data has no reasoning, and is too varied to tell from other prompts. So the repair keeps the new task "
        "with thinking off, and the model may think again where thinking is on. Serve the task with {switch}=False."
    )

    # What the data can show
    FEW_RIGHT = (
        "The base model gets under a tenth of {about} right, so they say little about forgetting. Of its responses, "
        "{cut:.0%} were cut off at {limit:,} tokens, and are not scored. See answers.csv, and --answer-tokens."
    )
    FEW_TOKENS = (
        "{about} {n:has|have} under {enough:,} scored tokens or examples, which is few to fit a map on. The bound on "
        "true forgetting is then loose. If the file has more, raise --max-tokens."
    )
    FEW_PER_CLASS = "{about} {n:has|have} under 15 examples a class, so the probes are weak, and the parts uncertain."

    # What a result lacks
    GAIN_UNKNOWN = "The base model lacks tokens of the new data, so the gain is given only with --old-data."
    NO_BLOCKS = "The view by block is left out. {reason}"
    NO_ADAPTER = "The repair was saved as a merged model only, and not as an adapter. {reason}"
    LARGE_ADAPTER = (
        "The adapter holds {count:,} layers whole, since their change is not of a low rank, as after DoRA. PEFT loads "
        "it, but servers that take only LoRA factors do not. Serve the merged model, or give --max-rank (max_rank=)."
    )

    # During training
    NOT_MEASURED = "Forgetting was not measured at step {step}. {reason}"
    SAMPLES_CHANGED = "The samples or the old data are not those with which the checkpoint was trained."
    NO_NEAR_SAMPLES = (
        "No chat prompts were found in the new data, so the samples are only general conversations. They give much "
        "less protection to prompts that resemble the new data."
    )
    DRIFT_EXCEEDED = (
        "Drift ended at {drift:.2f}, clearly above the {allowed:g} that was allowed. Lower the learning "
        "rate, train for more steps, or repair the saved model."
    )
