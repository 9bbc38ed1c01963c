"""The tuned numbers of `diagnose`, `repair`, `protect` and `sample`.

"Old" data is what the base model did well on, or what it generates in place of that. "New" data is what the model was
fine-tuned on. Users pass a config as `config=`, and it is saved with the result. `sample` uses `ProtectConfig`'s
defaults.
"""

import math
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Annotated, Any, NamedTuple, TypeVar, get_args, get_origin

from pentimento.common.errors import InputError

# What belongs to the new task: prompts like the training prompts, or also all under the training data's system prompt.
SIMILAR_PROMPTS = "similar"
SYSTEM_PROMPT = "system-prompt"
SCOPES = (SIMILAR_PROMPTS, SYSTEM_PROMPT)


class _Range(NamedTuple):
    """The values that a field may take, with both ends included."""

    lowest: float
    highest: float
    description: str


Count = Annotated[int, _Range(1, math.inf, "a whole number of at least 1")]
Share = Annotated[float, _Range(0, 1, "a share from 0 to 1")]
Fraction = Annotated[float, _Range(1e-6, 1 - 1e-6, "a share above 0 and below 1")]
Positive = Annotated[float, _Range(1e-30, math.inf, "a number above 0")]
NonNegative = Annotated[float, _Range(0, math.inf, "a number of at least 0")]


@dataclass(frozen=True, kw_only=True)
class _Config:
    """A config whose fields are checked against their annotations when it is made."""

    def __post_init__(self) -> None:
        for field in fields(self):
            name = f"{type(self).__name__}.{field.name}"
            value = _validate(name, getattr(self, field.name), field.type)
            object.__setattr__(self, field.name, value)


def _validate(name: str, value: Any, annotation: Any) -> Any:
    """Check a field's value, and return it as a plain Python number or as the config that it is."""
    if type(None) in get_args(annotation):
        return None if value is None else _validate(name, value, get_args(annotation)[0])
    if get_origin(annotation) is not Annotated:
        if not isinstance(value, annotation):
            raise InputError(f"{name} must be an instance of {annotation.__name__}, and not {value!r:.60}.")
        return value
    number_type, allowed = get_args(annotation)
    is_number = isinstance(value, Integral if number_type is int else Real) and not isinstance(value, bool)
    if not (is_number and math.isfinite(value) and allowed.lowest <= value <= allowed.highest):
        raise InputError(f"{name} must be {allowed.description}, and not {value!r:.60}.")
    return number_type(value)


ConfigType = TypeVar("ConfigType", bound=_Config)


def resolve_config(config: ConfigType | None, config_class: type[ConfigType]) -> ConfigType:
    """Return the config that a user passed, or the default one."""
    return config_class() if config is None else _validate("config", config, config_class)


def check_scope(scope: object) -> str:
    """Return the scope that a user stated, if it is one."""
    if not isinstance(scope, str) or scope not in SCOPES:
        raise InputError(f"--scope (scope=) must be {' or '.join(SCOPES)}, and not {scope!r:.60}.")
    return scope


@dataclass(frozen=True, kw_only=True)
class ScopeConfig(_Config):
    """The linear probe that decides which of a model's own prompts belong to the new task.

    Attributes:
        depth: The share of the base model's blocks after which its hidden states are read.
        max_tokens: The tokens of each prompt that are read.
        n_task_prompts: The most training prompts that it is fitted on.
        inverse_penalty: The `C` of its logistic regression, times the hidden size.
        outside_probability: Up to this probability of belonging to the task, a prompt is outside it.
        general_quantile: That limit is raised until this share of the general prompts are outside.
        variant_quantile: A reworded prompt is an example of the task if a probe that was fitted without any scores it
            above this share of the model's other prompts.
        unrelated_share: Up to this share of that limit, a prompt is clearly unrelated to the task.
        margin: A prompt is inside the task from this far above the limit. Those in between are not used.
    """

    depth: Fraction = 2 / 3
    max_tokens: Count = 32
    n_task_prompts: Count = 96
    inverse_penalty: Positive = 2.3
    outside_probability: Fraction = 0.35
    general_quantile: Share = 0.8
    variant_quantile: Share = 0.9
    unrelated_share: Share = 1 / 3
    margin: Fraction = 0.1


@dataclass(frozen=True, kw_only=True)
class PromptConfig(_Config):
    """How a chat model writes its own prompts. All four commands use the same method.

    Attributes:
        scope: The `ScopeConfig`.
        max_tokens: The longest short prompt. A diagnosis has no others.
        in_domain_share: The share of the short prompts that begin with the first words of a training prompt.
        prompts_per_variant: Those first words come from the variants, and from this many training prompts for each.
        familiar_share: The share of the in-domain prompts that also favour the training prompts' words.
        familiar_bias: What is added to the logits of those words.
        unpunctuated_share: The share of the in-domain prompts that lose their last punctuation mark, as typed ones do.
        n_first_tokens: A general prompt begins with one of this many likeliest tokens.
        first_token_temperature: The temperature of that first token. A high one varies the topics.
        temperature: The temperature of every other token.
        rewording_share: The share of the prompts inside the new task that reword one training prompt. The others
            are added to a list of training prompts,
        variant_temperature: at this temperature.
        end_bias: What is added to the logits of the tokens that end a sentence. Without it a model writes longer
            prompts than people do, and length alone would tell them from the training prompts.
        min_tokens: The number of tokens after which `end_bias` applies.
        long_share, long_tokens: The share of the replay prompts that are long, and the most tokens of one.
        max_seed_share: The largest share of them that come from the built-in seeds.
        max_earlier_share: For `protect`, the largest share that come from earlier protected fine-tunes.
        context_share: The share of the prompts that take a training row's system prompt, tools and images.
            In a replay, only those that are clearly unrelated to the task keep a system prompt or tools.
        follow_up_share: The share of the replay prompts that follow the first exchange of a training conversation.
        n_exchanges, max_exchange_tokens: The number of those exchanges, and the most tokens of the response in one.
        thinking_share: The share of the replay prompts that have thinking turned on, if the template has a switch.
    """

    scope: ScopeConfig = ScopeConfig()
    max_tokens: Count = 20
    in_domain_share: Share = 0.6
    prompts_per_variant: Count = 2
    familiar_share: Share = 0.5
    familiar_bias: NonNegative = 2.0
    unpunctuated_share: Share = 0.4
    n_first_tokens: Count = 200
    first_token_temperature: Positive = 1 / 0.35
    temperature: Positive = 0.7
    rewording_share: Share = 0.75
    variant_temperature: Positive = 0.9
    end_bias: NonNegative = 3.5
    min_tokens: Count = 3
    long_share: Share = 0.05
    long_tokens: Count = 96
    max_seed_share: Share = 0.28
    max_earlier_share: Share = 0.75
    context_share: Share = 0.25
    follow_up_share: Share = 0.2
    n_exchanges: Count = 4
    max_exchange_tokens: Count = 256
    thinking_share: Share = 0.25


@dataclass(frozen=True, kw_only=True)
class JudgeConfig(_Config):
    """How a model's responses are compared with the base model's. `diagnose`, `repair` and `protect` judge alike.

    Attributes:
        max_new_tokens: For a prompt with no right answer, this many tokens are compared with the base model's,
            unless `answer_tokens` is given.
        max_answer_tokens: The longest response to a question with a right answer, unless `answer_tokens` is given.
            One that has not ended by then is not scored.
        max_reasoning_tokens: The tokens of reasoning that may come before that response, on top of its limit.
        run_on_factor: Where the base model's response ended, another model's may be this many times as long. For a
            prompt with no right answer, it is a multiple of the limit.
        rounding_margin: The most by which rounding the weights may change a token's lead over the others, in logits.
        odds_drop_reworded: Greedy responses part at any near-tie. So a response has changed only if one of the base
            model's tokens is no longer the likeliest, and its odds have fallen by this factor.
        odds_drop_similar: The same factor for a response that still has many of the base model's words.
        similar_f1: The word overlap (F1) from which a response counts as that similar.
        format_new_share: A word or mark belongs to the fine-tuning format if more than this share of the training
            responses have it,
        format_base_share: and at most this share of the base model's responses do.
    """

    max_new_tokens: Count = 64
    max_answer_tokens: Count = 512
    max_reasoning_tokens: Count = 4096
    run_on_factor: Count = 3
    rounding_margin: NonNegative = 1.0
    odds_drop_reworded: Positive = 4.0
    odds_drop_similar: Positive = 20.0
    similar_f1: Share = 1 / 3
    format_new_share: Share = 0.6
    format_base_share: Share = 0.1


@dataclass(frozen=True, kw_only=True)
class SkillConfig(_Config):
    """How the suite of skills is asked, and how its verdicts are reached.

    Attributes:
        max_new_tokens: The longest response, unless `answer_tokens` is higher. The prompts ask for short ones.
        max_reasoning_tokens: The tokens of reasoning that may come before it, on top of that limit.
        run_on_factor: Where the base model's response ended, another model's may be this many times as long.
        min_base_passes: The base model has a skill if it passes this many of its prompts, look-alikes aside.
        max_p_value: A change is real if McNemar's exact test, on both sides, gives a p-value below this,
        min_change: and if it is at least this share of the prompts.
        max_context_tokens: The longest start of a training conversation after which the suite is asked again.
        n_fitted_responses, fitted_tokens: The map that realigns hidden states is fitted on this many responses, and
            on this many tokens of each.
    """

    max_new_tokens: Count = 256
    max_reasoning_tokens: Count = 2048
    run_on_factor: Count = 2
    min_base_passes: Count = 8
    max_p_value: Fraction = 0.05
    min_change: Share = 0.05
    max_context_tokens: Count = 4096
    n_fitted_responses: Count = 160
    fitted_tokens: Count = 32


@dataclass(frozen=True, kw_only=True)
class LossConfig(_Config):
    """The distillation loss on one data set: the KL divergence from a teacher's predictions.

    Attributes:
        label_weight: The share of the target distribution that goes to the data's own label, and not to the teacher.
        first_token_weight: The weight of each response's first token, beside 1 for the mean over all tokens. The
            first token decides a response's format.
        parting_weight: The weight of the first token of each response at which the student's likeliest token is not
            the teacher's. From there on, the student would write another response.
        parting_odds: The teacher must prefer its own token there by more than these odds, so near-ties do not count.
        reverse_weight: The weight of the reverse KL divergence, beside 1 for the forward one. It presses hardest on
            tokens that the teacher would never choose, such as those of the fine-tuning format.
        max_log_odds: A cap on the teacher's log-odds for the label. Lower values penalise a shrinking margin earlier.
        score_weight: For a head that gives scores and not classes, the weight of their squared error, which is in
            units of the teacher's variance.
    """

    label_weight: Share = 0.0
    first_token_weight: NonNegative = 0.25
    parting_weight: NonNegative = 0.0
    parting_odds: Annotated[float, _Range(1, math.inf, "a number of at least 1")] = 3.0
    reverse_weight: NonNegative = 0.0
    max_log_odds: NonNegative | None = None
    score_weight: NonNegative = 0.5


@dataclass(frozen=True, kw_only=True)
class DriftConfig(_Config):
    """How far a model is from a teacher on one example. `protect` steers by it, and `repair` finds the worst by it.

    Attributes:
        plausible_ratio: Drift counts the probability that has left the tokens which were at least this likely,
            relative to the teacher's first choice. With a lower ratio, a wrong fact would not count.
        window: Drift is taken at the worst position in each window of this many tokens.
    """

    plausible_ratio: Fraction = 0.1
    window: Count = 24


@dataclass(frozen=True, kw_only=True)
class DistillationConfig(_Config):
    """One round of a repair's training, from the base model on old data and from the fine-tuned model on new data.

    Attributes:
        steps: The number of optimizer steps.
        learning_rate_scale: A multiple of the learning rates in `OptimizerConfig`.
        old_weight: The weight of the loss on old data, beside 1 for the loss on new data.
        old_tokens, new_tokens: The tokens of each data set in one step. A step has at least one example of each.
        old_loss, new_loss: The `LossConfig` of each data set.
        worst_share: This share of each data set, on which the model has drifted furthest from its teacher, makes up
            half of the round. At 0, all examples count alike.
        worst_tokens: That drift is measured on this many tokens of each response.
    """

    steps: Count = 20
    learning_rate_scale: Positive = 0.5
    old_weight: NonNegative = 0.4
    old_tokens: Count = 190
    new_tokens: Count = 220
    old_loss: LossConfig = LossConfig(first_token_weight=0.1, parting_weight=0.25, reverse_weight=0.5)
    new_loss: LossConfig = LossConfig(label_weight=0.4, parting_weight=0.3)
    worst_share: Share = 0.0
    worst_tokens: Count = 12


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig(_Config):
    """The LoRA layers that a repair trains, and their Adam optimizer.

    Attributes:
        rank: The number of each update's main directions that are trained. `max_rank` may lower it.
        lora_a_learning_rate, lora_b_learning_rate: The peak rates of the two factors, as multiples of the root mean
            square of their entries. They fall linearly to zero over a round.
        warmup_steps: The steps over which the rates rise to their peak.
        adam_beta2: The decay of Adam's second moment.
        max_grad_norm: The norm to which gradients are clipped.
    """

    rank: Count = 16
    lora_a_learning_rate: Positive = 0.025
    lora_b_learning_rate: Positive = 0.1
    warmup_steps: Count = 3
    adam_beta2: Fraction = 0.99
    max_grad_norm: Positive = 1.0


@dataclass(frozen=True, kw_only=True)
class RegMeanConfig(_Config):
    """The closed-form merge with which every repair starts (Jin et al. 2023).

    Attributes:
        old_weight: The weight of old inputs, beside 1 for new inputs.
        shrinkage: The share by which each input's variance is raised, as a regulariser.
        other_share: The share of their update that embeddings, norms and other layers that are not linear keep.
        tied_ridge: The ridge for a head that is tied to the embeddings, as a multiple of the median input's mean
            square. A large change that the head's inputs cannot see would still do great harm to the embeddings.
    """

    old_weight: NonNegative = 0.5
    shrinkage: NonNegative = 0.1
    other_share: Share = 0.7
    tied_ridge: NonNegative = 3.0


@dataclass(frozen=True, kw_only=True)
class RegressionConfig(_Config):
    """The closed-form merge with which a chat model's repair starts: a ridge regression of hidden states in each block.

    Attributes:
        old_weight: The weight of the old data, beside 1 for the new data.
        prompt_weight, first_token_weight: The weights of a prompt's token, and of the position that predicts a
            response's first token, beside 1 for the other positions of a response.
        ridge: The penalty on each input's coefficients, as a share of its mean square.
        rank: The rank of each block's correction. `max_rank` may lower it.
        max_tokens: The most tokens of each data set. Their hidden states after one block are held in memory.
    """

    old_weight: Positive = 1.0
    prompt_weight: NonNegative = 0.1
    first_token_weight: Positive = 12.0
    ridge: Positive = 0.2
    rank: Count = 16
    max_tokens: Count = 32_768


@dataclass(frozen=True, kw_only=True)
class SelectionConfig(_Config):
    """How a repair searches for candidates and selects one, on the validation rows.

    Attributes:
        keep_margin: The standard errors by which a candidate's new loss must be within the limit that `keep` sets.
            Selection favours the lucky.
        significance: The standard errors by which one model must forget less than another to count as better.
        negligible_share: A share of the forgetting that is not worth any of the new task, however surely it is won.
        enough_recovered: Once this share of the old loss is recovered, no further candidate is made.
        little_recovered: Below this share, a second round follows one that missed `keep`, and weight interpolation is
            tried too.
        line_search_points: The number of points that are tried between two models. Up to twice as many are tried
            while none meets `keep`.
        step_back: An encoder-decoder whose texts fall short moves this share of the way back to the fine-tuned
            model. Each further move is half as long again.
    """

    keep_margin: NonNegative = 1.0
    significance: NonNegative = 2.0
    negligible_share: Share = 0.01
    enough_recovered: Share = 0.97
    little_recovered: Share = 0.8
    line_search_points: Count = 3
    step_back: Annotated[float, _Range(0.01, 1, "a share from 0.01 to 1")] = 0.15


@dataclass(frozen=True, kw_only=True)
class ChatRepairConfig(_Config):
    """The repair of a chat model that was fine-tuned on chats.

    Attributes:
        n_prompts: The number of prompts that the base model writes. Repeats and prompts of the new task are dropped.
        min_prompts: With fewer left than this, the repair needs old data.
        topic_share: The share of the prompts that are worded like a training prompt, on one of the built-in topics.
        validation_share, test_share: The shares of those prompts that are held out.
        n_loss_prompts: The prompts of each held-out split on which the loss is measured too.
        response_tokens: The tokens of each response that are replayed, unless `answer_tokens` is given.
        long_every, long_response_tokens: One response in so many is replayed up to this many tokens.
        n_variants: The number of prompts in which the base model rewords the new task. Some are off its subject, so
            with many more, short general prompts can stay in the fine-tuning format.
        variant_tokens: The tokens of the fine-tuned model's response to each that are replayed.
        n_small_talk: The number of training prompts that are replayed with a greeting or the like around them.
        small_talk_every: One old prompt in so many gets such words too, so that they decide nothing.
        n_task_validation, n_task_test: The most held-out rows of the new data, and also the most reworded prompts, to
            which responses are generated and compared with the fine-tuned model's.
        held_out_share, held_out_rows, held_out_tokens: Three limits on each held-out split of the new data. The last
            counts the tokens of its responses.
        new_train_tokens: The most tokens of new data that are trained on.
        regmean_tokens: The tokens of each data set from which RegMean takes its statistics.
        first_round: The `DistillationConfig` that follows RegMean. It caps the log-odds, or old responses would be
            recovered by shrinking the whole update.
        refining_round: The gentler one that follows the block-wise regression, which leaves less to do.
        later_round: The same for the rounds after either.
        catch_up_round: The same for a round after one that missed `keep`, on a task with exact answers.
        light_round: The same on any other task.
        light_step_back: A light round starts this share of the way back to the fine-tuned model. That step alone would
            meet `keep`, but undo each choice that the fine-tuned model is very sure of, such as not to think.
        open_task_share: On a task without exact answers, the new data's `label_weight` and `parting_weight` are
            multiplied by this. There they mostly memorise the wording of the rows that are trained on.
        usual_rounds: The most rounds, once some candidate beats the fine-tuned model.
        max_rounds: The most rounds in any case.
        validation_odds_drop: A validation response has changed if one of its tokens is no longer the likeliest, and
            its odds have fallen by this factor.
        max_changed: A round that meets `keep` is the last, if no more than this share of the old validation responses
            have changed,
        max_task_changed: no more than this share of those on the new task,
        max_lost_matches: and no more than this share of the exact matches on the user's old data are lost.
        merge_strictness: The merge alone is enough if it stays within those limits, with the two on old data divided
            by this. A budget below 1 lowers it in proportion.
    """

    n_prompts: Count = 320
    min_prompts: Count = 48
    topic_share: Share = 0.35
    validation_share: Fraction = 0.125
    test_share: Fraction = 0.15
    n_loss_prompts: Count = 16
    response_tokens: Count = 24
    long_every: Count = 16
    long_response_tokens: Count = 96
    n_variants: Count = 64
    variant_tokens: Count = 40
    n_small_talk: Count = 36
    small_talk_every: Count = 10
    n_task_validation: Count = 12
    n_task_test: Count = 20
    held_out_share: Annotated[float, _Range(0.01, 0.4, "a share from 0.01 to 0.4")] = 1 / 6
    held_out_rows: Count = 96
    held_out_tokens: Count = 1536
    new_train_tokens: Count = 8192
    regmean_tokens: Count = 2560
    first_round: DistillationConfig = DistillationConfig(
        steps=32,
        learning_rate_scale=1.0,
        new_loss=LossConfig(label_weight=0.4, parting_weight=0.3, max_log_odds=2.0),
    )
    refining_round: DistillationConfig = DistillationConfig(
        steps=32,
        old_weight=0.6,
        old_loss=LossConfig(first_token_weight=0.3, parting_weight=0.5, reverse_weight=0.5),
        new_loss=LossConfig(first_token_weight=0.3, parting_weight=0.5, label_weight=0.2),
    )
    later_round: DistillationConfig = DistillationConfig(worst_share=0.2, worst_tokens=8)
    light_round: DistillationConfig = DistillationConfig(steps=12, learning_rate_scale=0.2)
    catch_up_round: DistillationConfig = DistillationConfig(
        learning_rate_scale=0.3,
        new_tokens=440,
        new_loss=LossConfig(label_weight=1.0, max_log_odds=2.0),
        worst_share=0.15,
        worst_tokens=48,
    )
    light_step_back: Share = 0.1
    open_task_share: Share = 0.5
    usual_rounds: Count = 3
    max_rounds: Count = 7
    validation_odds_drop: Positive = 8.0
    max_changed: Share = 0.2
    max_task_changed: Share = 0.15
    max_lost_matches: Share = 0.1
    merge_strictness: Annotated[float, _Range(1, math.inf, "a number of at least 1")] = 4.0

    def __post_init__(self) -> None:
        super().__post_init__()
        shares = [self.validation_share, self.test_share, 1 - self.validation_share - self.test_share]
        if min(shares) * min(self.min_prompts, self.n_prompts) < 2 or self.n_prompts < self.min_prompts:
            raise InputError(
                "ChatRepairConfig.n_prompts must be at least min_prompts, and validation_share and test_share must "
                "leave at least 2 of min_prompts in each of the train, validation and test splits."
            )


@dataclass(frozen=True, kw_only=True)
class RepairConfig(_Config):
    """The settings of `repair_checkpoints`.

    Attributes:
        prompts, judge, skills, regmean, regression, optimizer, selection, drift_measure: The configs of those steps.
        top_k: The number of tokens or classes whose probabilities are cached for each of a teacher's predictions.
        reweighting: The factor by which the old data's weight rises after a round that meets `keep`, and falls after
            one that does not.
        chat: A `ChatRepairConfig`, for a chat model that was fine-tuned on chats.
        loss_round: The `DistillationConfig` for any other model. A round grows to one pass over the data, and
            its learning rate then falls with the square root of its length.
    """

    prompts: PromptConfig = PromptConfig()
    judge: JudgeConfig = JudgeConfig()
    skills: SkillConfig = SkillConfig()
    regmean: RegMeanConfig = RegMeanConfig()
    regression: RegressionConfig = RegressionConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    selection: SelectionConfig = SelectionConfig()
    drift_measure: DriftConfig = DriftConfig()
    top_k: Count = 64
    reweighting: Positive = 2.0
    chat: ChatRepairConfig = ChatRepairConfig()
    loss_round: DistillationConfig = DistillationConfig(
        steps=32,
        old_weight=2.0,
        old_tokens=256,
        new_tokens=256,
        old_loss=LossConfig(first_token_weight=0.0),
        new_loss=LossConfig(first_token_weight=0.0, label_weight=0.3),
    )


@dataclass(frozen=True, kw_only=True)
class DiagnosisConfig(_Config):
    """The settings of `diagnose_checkpoints`.

    Attributes:
        prompts, judge, skills: The configs of those steps.
        n_prompts: The number of prompts that a chat model writes.
        min_prompts: With fewer left than this, they are not used.
        new_tokens: The tokens of new data on which exact match is measured; and the loss, if there is no old data.
        hint_tokens: The tokens of the base model's response that are given as a hint, to see if the rest comes back.
        best_step_keep: With `all_checkpoints`, the best step forgets least among those with this share of the run's
            largest gain.
    """

    prompts: PromptConfig = PromptConfig()
    judge: JudgeConfig = JudgeConfig()
    skills: SkillConfig = SkillConfig()
    n_prompts: Count = 64
    min_prompts: Count = 16
    new_tokens: Count = 12_288
    hint_tokens: Count = 8
    best_step_keep: Share = 0.97


@dataclass(frozen=True, kw_only=True)
class ProtectConfig(_Config):
    """The settings of `protect`. A field that begins with `chat_` replaces its namesake for a chat model.

    Attributes:
        prompts, judge, loss, drift_measure: The configs of those steps.
        top_k: The number of tokens or classes whose probabilities are cached for each of the base model's predictions.
        min_samples, max_samples: Limits on the number of samples. Between them, each row that is trained on gets one
            conversation, or half a text.
        response_tokens, text_tokens: The length of a sampled response, and of a sampled text.
        long_every, long_response_tokens: One response in so many may have this many tokens.
        n_validation, n_test: The most samples of each source that are held out to check drift during training, and
            to report on at the end. Each is at most a sixth of the source.
        weight, chat_weight: The weight of the replay loss, beside 1 for the trainer's own.
        replay_share: The tokens of a step's replay, as a share of the step's own.
        min_batch_size, max_batch_size: Limits on the number of samples in a step's replay.
        prefix_tokens: Most responses are replayed only up to this many tokens, which decide their format. That leaves
            room for more prompts. Where `<think>` is not one token, the choice to think can come as late as the fifth.
        whole_every: One response in this many is replayed whole.
        drift, chat_drift: The drift that is allowed by default.
        replay_every: The period of replay, in steps. By default it is the allowed drift over the default one,
            rounded. So `drift=0.3` replays a chat model in every second step.
        max_weight_factor: While drift is above its limit, every step has replay, at up to this multiple of the weight.
        safe_drift_share: That weight falls again once drift is below this share of its limit.
        far_drift_factor: Above this multiple of the allowed drift, the new task is no longer spared: responses are
            replayed whole, and replay's gradient is added to the task's.
        check_share: The tokens that checks of drift may take, as a share of those that are trained on.
        momentum_bound: The largest replay gradient of a weight, in square roots of Adam's second moment.
    """

    prompts: PromptConfig = PromptConfig()
    judge: JudgeConfig = JudgeConfig()
    loss: LossConfig = LossConfig(first_token_weight=0.5, score_weight=4.0)
    drift_measure: DriftConfig = DriftConfig()
    top_k: Count = 64
    min_samples: Count = 256
    max_samples: Count = 2048
    response_tokens: Count = 32
    text_tokens: Count = 128
    long_every: Count = 32
    long_response_tokens: Count = 96
    n_validation: Count = 24
    n_test: Count = 40
    weight: Positive = 0.3
    chat_weight: Positive = 0.15
    replay_share: Positive = 0.25
    min_batch_size: Count = 4
    max_batch_size: Count = 32
    prefix_tokens: Count = 8
    whole_every: Count = 6
    drift: Fraction = 0.25
    chat_drift: Fraction = 0.15
    replay_every: Count | None = None
    max_weight_factor: Annotated[float, _Range(1, math.inf, "a number of at least 1")] = 2.0
    safe_drift_share: Share = 0.8
    far_drift_factor: Positive = 2.0
    check_share: Positive = 0.3
    momentum_bound: Positive = 3.0
