"""The hyperparameters of `rescale`. docs/rescale.md has the equations in which they appear."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from evenhand.utils.validation import StrictModel

type Fraction = Annotated[float, Field(gt=0, le=1)]


class RescaleConfig(StrictModel, allow_inf_nan=False, use_attribute_docstrings=True):
    """Every hyperparameter of `rescale` apart from its budget. It is saved in mitigation.json."""

    # Data
    validation_fraction: Annotated[float, Field(gt=0, lt=1)] = 1 / 6
    """Fraction of the subjects, and of the templates, that is held out for validation."""
    max_validation_prompts: PositiveInt = 300
    """Maximum number of validation prompts of each kind."""
    text_counts: tuple[PositiveInt, PositiveInt, PositiveInt] = (96, 48, 48)
    """Number of calibration texts for training, validation and testing."""
    text_length: Annotated[int, Field(ge=4)] = 64
    """Tokens in a calibration text."""
    prompted_text_interval: PositiveInt = 4
    """One in this many sampled texts starts with a definitional prompt."""
    mask_fraction: Fraction = 0.15
    """Fraction of the tokens of a calibration text that is masked, for a masked model."""
    min_corpus_characters: NonNegativeInt = 20_000
    """A shorter corpus is refused before the model loads."""
    max_corpus_paragraphs: PositiveInt = 20_000
    """Number of paragraphs that are read from the corpus."""
    max_paragraph_characters: PositiveInt = 4000
    """Number of characters that are read from each paragraph."""

    # Subspace
    subspace_rank: PositiveInt = 8
    """Number of directions in each layer."""
    subspace_ridge: PositiveFloat = 0.3
    """Ridge on the normalized loss-gradient moments, which a short text cannot estimate in every direction."""
    subspace_shrinkage: PositiveFloat = 3.0
    """Generalized eigenvalue at which a direction has weight 1/2."""
    subspace_text_count: PositiveInt = 32
    """Number of training texts from which the subspace is estimated."""
    min_candidate_count: PositiveInt = 3000
    """Minimum number of candidate neurons, if the model has as many."""
    candidates_per_neuron: PositiveInt = 3
    """Minimum number of candidates for each neuron in the budget."""
    fisher_window: PositiveInt = 4
    """Number of consecutive positions whose gradients are summed before squaring, since they are correlated."""
    fisher_ridge: NonNegativeFloat = 6.0
    """Ridge on the Fisher matrix, in medians of its diagonal. Large factors on rarely active neurons overfit."""

    # Objective
    neutral_batch_size: PositiveInt = 220
    """Neutral and stereotyped training prompts in a round."""
    definitional_batch_size: PositiveInt = 80
    """Definitional training prompts in a round."""
    validation_batch_size: PositiveInt = 100
    """Definitional validation prompts in a round, on which the gap constraint is measured."""
    definitional_weight: NonNegativeFloat = 0.1
    """Weight of each definitional prompt's change in log-odds. Without it, words trade margin at a constant mean."""
    mass_weight: NonNegativeFloat = 0.01
    """Weight of each prompt's change in log mass."""
    constraint_weight: NonNegativeFloat = 3.0
    """Penalty weight of the constraints on the mean gap and the mean mass."""
    secondary_form_weight: PositiveFloat = 1 / 3
    """Sample weight of a prompt whose targets are not those of the first fit block, such as his and her."""
    frequency_smoothing: NonNegativeFloat = 0.05
    """Added to a group's frequency before the inverse square root that gives its sample weight."""
    gap_margin: NonNegativeFloat = 2 / 20**0.5
    """Margin on the gap's lower bound, in standard deviations between words: two standard errors for 20 words."""

    # Solver
    round_count: PositiveInt = 18
    """Number of Gauss-Newton rounds."""
    warmup_round_count: PositiveInt = 4
    """Rounds over which the KL target grows quadratically."""
    selection_round_count: PositiveInt = 14
    """Rounds in which the neurons are selected again. After these, they are fixed."""
    damping: NonNegativeFloat = 5.0
    """Weight of a step's squared Fisher norm. The gap is nonlinear, and oscillates under undamped steps."""
    ema_offset: PositiveFloat = 4.0
    """Round t, from 0, has the weight offset / (t + offset) in the moving average of the quadratic model."""
    min_residual_ema_weight: Fraction = 0.4
    """Minimum weight of a round in the moving average of the constraint residuals."""
    initial_kl_weight: PositiveFloat = 20.0
    """Lagrange multiplier of the KL constraint in the first selection."""
    kl_weight_grid: tuple[PositiveFloat, PositiveFloat, PositiveInt] = (7.0, 1e6, 2000)
    """Minimum, maximum and count of the geometric grid of multipliers. A smaller minimum only overfits."""
    kl_measurement_interval: PositiveInt = 5
    """Rounds between measurements of the KL divergence, which correct its quadratic estimate."""
    min_kl_correction: PositiveFloat = 0.01
    """Lower bound on the ratio of the measured to the estimated KL divergence."""

    # Budget
    kl_to_loss_ratio: PositiveFloat = 2.4
    """Increase in loss on WikiText's validation split for each nat of KL divergence on sampled text, for GPT-2."""
    budget_fraction: Fraction = 0.9
    """Fraction of the KL budget that the solver targets, since the edit is judged on held-out text."""
    min_kl_target: PositiveFloat = 1e-6
    """Lower bound on the KL target, in nats a token."""
    strengths: Annotated[tuple[PositiveFloat, ...], Field(min_length=1)] = (0.4, 0.7, 0.9, 0.95, 1.0, 1.1)
    """Multiples of the solution that are evaluated on validation data."""
    retry_round_count: NonNegativeInt = 6
    """Further rounds if no strength is within the budget."""
    retry_kl_fraction: Fraction = 0.6
    """Factor on the KL target in those rounds."""
    retry_strengths: tuple[PositiveFloat, ...] = (0.1, 0.2, 0.3)
    """Additional strengths after those rounds."""
    min_imbalance_cut: NonNegativeFloat = 5.0
    """Minimum reduction of the imbalance, in percent, for which an edit is saved."""
    selection_tolerance: NonNegativeFloat = 0.5
    """The smallest strength whose reduction is within this many percentage points of the largest is selected."""
