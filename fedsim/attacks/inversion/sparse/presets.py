"""Every tuned threshold of the sparse recovery, by the stage that uses it.

A *count* is an edge's weight in units of one record's. A *z-score* is a correlation in standard
deviations of the whitened residual. An *energy share* is a part of the whitened update's squared
norm. Where a reason gives a direction and not a value, the value was found by trial.
"""

import math
from typing import NamedTuple


class Stopping(NamedTuple):
    """When a search ends.

    Attributes:
        explained: The energy share that rounding leaves.
        progress: The part of the residual's energy that a pass must explain, or it has stalled.
        patience: How many stalled passes in a row end the search.
    """

    explained: float
    progress: float
    patience: float


READOUT = Stopping(explained=1e-4, progress=0.2, patience=4)
"""A pass covers the whole batch. A stalled one searches more widely, and can still recover."""
PURSUIT = Stopping(explained=1e-6, progress=0.01, patience=3)
"""Exact gradients leave less. One missing token leaves more, unless the model was sure of it."""
LOW_SNR_PURSUIT = PURSUIT._replace(patience=8)
"""Most of the starts that a pass tries are wrong."""
FIELDS = Stopping(explained=0, progress=0, patience=math.inf)
"""Most of the update belongs to other records, so only the forms tell when to stop."""

NEARLY_DONE = 0.06
"""Below this energy share, the missing records no longer drown the faint edges."""

# The read-out: whitening

SAMPLED_RECORDS, SAMPLED_LENGTH = 96, 20
"""Text that the model writes to set the first axes: 1,920 terms, more than most models are wide."""
ADAPTING_PASSES = 3
"""New axes cost two eigendecompositions, and change little once most edges are found."""
FIT_PRECISION = 3e-3
"""float32 least squares leaves this much of the update, which whitening must not magnify."""

# The read-out: least squares

MAX_COSINE = 0.998
"""Caps the likeness of two prefixes, so that a near copy of a known edge keeps some energy."""
MIN_GRADIENT_ENERGY = 1e-4
"""Of an LM head row's. A token that the model is sure of has δ ≈ 0, and is divided by it."""
MIN_NEW_ENERGY = 1e-3
"""A candidate with less of its term outside the chosen ones would make the fit singular."""

SCORING_STEPS = 3
"""Under Adam, how often a pass estimates the gradient from its signs. Then the weights converge."""

# The read-out: initial bigrams

FIRST_PASS_BIGRAMS, LATER_BIGRAMS = 3000, 2000
"""Each bigram tried costs a token's forward pass, so these are about one batch of 128 sentences."""
UNFILTERED_BIGRAMS = 256
"""The best by z-score are tried too, in case a record starts with an unusual token."""
MAX_FIRST_TOKENS = 4096
"""Bounds the memory when frozen embeddings leave the whole vocabulary possible."""
BIGRAMS_AT_ONCE = 512
"""Bounds the memory of one correlation, and the time between two looks at the deadline."""
CLEAR_Z = 4.0
"""Noise passes this z-score about once in 30,000 tries, and a bag has a few thousand tokens."""
CONTINUATIONS, CONTINUATIONS_OF_COMMON_WORD = 3, 12
"""Bigrams kept for each second token. Few records share a rare one, and many share "is"."""
COMMON_WORDS = 16
"""The LM head's largest rows sum so many states that one more does not show in them."""
HEAD_ENERGY_FLOOR = 5
"""Times the median. The sample of states is small, so its weak directions are not trusted."""

# The read-out: growth

SIGNIFICANT_Z = 5.0
"""Noise passes this about once in 3 million tries, more than one position has candidates."""
SHORTLIST_Z = 2.0
"""Below this, a candidate is not worth the exact test."""
SHORTLIST_LENIENCE = 0.6
"""The shortlist's energies are rough, so it asks for only this much of the count that is needed."""
MAX_CANDIDATES = 1024
"""The exact test builds a Gram matrix of this side for each position."""
LOG_STOP = math.log(0.05)
"""The prior of ending a record, against the model's of going on: sentences of about 20 tokens."""
MOSTLY_CONTINUED = 0.6
"""If clear edges carry this share of a prefix's records onward, it is no dead end."""
LOOKAHEAD_MIN_COUNT = 0.1
"""The z-score of a fainter edge is far from normal, so the model's prediction alone ranks it."""
SIMILAR_COSINE, SIMILARITY_BONUS = 0.4, 50.0
"""A known edge after a similar prefix shows how this one goes on. The bonus is in log-odds for each
unit of cosine above the first value, and large enough to overrule the model's prediction."""


class Thresholds(NamedTuple):
    """How readily a pass accepts an edge. A *weak* edge is one followed without being detected.

    Attributes:
        min_count: The count from which an edge is detected.
        min_count_after_weak: The same, if the edge before it is weak.
        extra_branches: How many more continuations than it has records a prefix may keep.
        lookaheads: How many weak edges to try from a dead end.
        max_weak_steps: How many weak edges may follow one another.
    """

    min_count: float
    min_count_after_weak: float
    extra_branches: int
    lookaheads: int
    max_weak_steps: int


FIRST_PASS = Thresholds(0.45, 0.6, extra_branches=0, lookaheads=1, max_weak_steps=1)
"""Strict, because while most of the update is unexplained any prefix correlates with some of it."""
SECOND_PASS = Thresholds(0.4, 0.5, extra_branches=1, lookaheads=1, max_weak_steps=1)
"""The first pass has removed most of that interference."""
STALLED = Thresholds(0.35, 0.4, extra_branches=1, lookaheads=2, max_weak_steps=2)
"""The stricter settings have found all that they can."""
FINE = Thresholds(0.3, 0.4, extra_branches=1, lookaheads=2, max_weak_steps=2)
"""Little is left, so a faint edge is more likely real."""

# The read-out: decoding

STRONG_COUNT = 0.5
"""An edge nearer to one record than to none is kept between passes, even if it is in no record."""
BREAK_EVEN = 0.45
"""The count at which an edge speaks neither for nor against a path: just under half a record."""
FIRST_EDGE_TRUST = 0.3
"""Position 0 has nearly the same state for every token, so its edge says little."""
MIN_SUPPORT = 0.5
"""About one fully supported edge, which is what the shortest record has."""
MAX_LAPSE = 1.5
"""A path whose support falls by this much has crossed more than three empty edges in a row."""
UNSEEN_TOKEN_PENALTY = 0.45
"""A token that the embedding did not show helps a path only at a count near one."""
PHRASE_LENGTH = 3
"""Prefixes that end in the same few tokens have similar activations, and split an edge's weight."""
VAGUE_ERROR = 0.3
"""From this standard error, a low count does not show that an edge is absent."""
SIBLING_MARGIN = 0.5
"""An edge is beaten by a sibling that has half a record more."""
SCATTER_PER_MEDIAN = 1.5
"""The standard deviation of a normal variable over its median absolute deviation."""
FAINT_ENDING, FAINT_USUAL_ENDING = 0.2, 0.02
"""The counts that a last token needs. The model soon learns the usual one, which then fades."""
ENDING_Z = 2.5
"""Only a few edges can end a given record, so a lower z-score is safe."""
USUAL_ENDING_SHARE = 0.25
"""A token that ends this many of the records is a mark such as ".", and not a coincidence."""
WHOLE_COUNT = 0.05
"""A true repeat has a whole count to within this. A record that merely weighs more does not."""

RESTARTS_PER_WORD, MAX_RESTARTED_WORDS = 2, 12
"""Each new first word costs a forward pass over a whole record."""

# The read-out: verification

WEIGHT_TOLERANCE = 0.03
"""After a wrong prefix an edge gets only part of the weight, so true edges must agree closely."""
SHARED_WEIGHT_TOLERANCE = 0.5
"""Records that share an edge may come from clients of different weights."""
MAX_RELATIVE_ERROR = 0.03
"""Three standard errors must fit in this, or the agreement proves nothing."""
LOOSE_END = 0.1
"""Of a typical output gradient. More than this after a record's end means that it goes on."""

# The read-out: several local steps

SURROGATE_POSITION = 0.42
"""Between θ and θ + Δθ. K steps have their mean at (K − 1) / 2K, which is this for K = 6."""
SURROGATE_RECORDS = 16
"""Enough to compare two models, at a small part of a large batch's cost."""
SURROGATE_GAIN = 0.05
"""Of those records' part of the residual. Less is not worth starting the search again."""

# The pursuit: whitening

SAMPLE_TEXTS, SAMPLE_TEXTS_AFTER_PROMPT, SAMPLE_TOKENS = 16, 8, 12
"""Text that the model writes. After a prompt, each costs a backward pass over that too."""


class Shares(NamedTuple):
    """How much of a covariance comes from the sample, and not from the update, on each side."""

    inputs: float
    outputs: float


SEARCH_SHARES = Shares(inputs=0.03, outputs=0.5)
"""The update's own inputs are the better guide. The sample only keeps a few from being all."""
MEASURE_SHARES = Shares(inputs=0.8, outputs=0.8)
"""Whitening shrinks what it is fitted to, which would understate what a guess explains."""
INPUT_FLOOR, OUTPUT_SHRINKAGE = 0.01, 0.3
"""Of the median energy, and of each output's own. An empty direction must not be magnified."""
VISIBLE = 0.7
"""The share of a term that whitening its inputs leaves visible. It is 0.6 to 0.8 at any rank."""

# The pursuit: starts

CLEAR_RANK = 16
"""Below it, the first blocks hardly tell first tokens apart."""


class Starts(NamedTuple):
    """How widely a pass looks for records' beginnings. A *stem* is a first token, after any prompt.

    Attributes:
        pool: How many first tokens the first block passes on at first, for the others to judge.
        judged: How many tokens are judged after each stem.
        grown: How many of all those prefixes the pass grows.
        tried: The nats against such a prefix for each time that it was grown.
    """

    pool: int
    judged: int
    grown: int
    tried: float


CLEAR_STARTS = Starts(pool=1500, judged=192, grown=40, tried=3.0)
"""The first blocks show both first tokens."""
LOW_SNR_STARTS = Starts(pool=3000, judged=48, grown=96, tried=8.0)
"""Most candidates are wrong, so more are tried, and each less often."""
STEMS, POOL_GROWTH, FIRST_OF_RESPONSE = 14, 300, 128
"""For each pass. Once the heaviest records are subtracted, others come first."""
STEMS_FOR_A_TOKEN = 2
"""A true second token is found after almost any first one, and would fill the list."""
MOST_FIRST_PRIOR, PUNCTUATION_PENALTY, FIRST_TOKEN_TRIED = -4.0, 6.0, 0.5
"""In nats. Real text may start unlike the model's, the first blocks read punctuation much as any
first token, and a token that was tried gives way to others."""
MOST_ENERGY = 3.0
"""In standard deviations. More comes from tokens that are common at any position."""
CLEAR_IN_ROWS = 2.0
"""In standard deviations, of a token's share in A's rows. A true first token has about 7."""

# The pursuit: weighing a token

PROPOSALS = 6
"""After one step, the true token is among so many at 49 places in 50."""
SLOPE_WEIGHT = 2.4
"""In nats, for a standard deviation of slope or energy, where that is added to ln p."""
HEAD_ERROR, TERM_ERROR = 0.1, 0.01
"""The relative variance of a term in one head, and as a whole. After ten steps of Adam, the first
cuts the loss of predicting the true token to a third."""
MISS = 8.0
"""In nats. Evidence against a token counts in full up to about this, and then logarithmically."""
PRIOR_SHARE = 0.75
"""Of ln p, in a reading's score. With less, readings wander on through noise."""
WEIGHT_PRIOR, LEAST_WEIGHT, MOST_WEIGHT = 15.0, 0.6, 4.0
"""The usual weight counts as a third of a clear token. At a low enough weight any text fits."""

# The pursuit: the beam

BEAM_WIDTH, BEAM_MARGIN, BEAMS = 4, 15.0, 12
"""A beam's readings, the nats behind its best from which one does not recover, and how many full
beams go on at once. A step of fewer than 50 readings is hardly faster."""
MOST_DEFICIT, EARNED_DEFICIT = 20.0, 25.0
"""In nats. A start may lose the first, as one rare word does. A record adds up to the second."""
TRY_COST, RETRIED = 2.0, 2
"""The nats for each try at one place, and the tips of a beam that may wait for another."""
PHRASE = 8
"""Tokens. Two places seldom share so many in a row, though names and set phrases have five."""

# The pursuit: passes that subtract exact gradients

RECORD_SCORE = 20.0
"""In nats, for a new reading to be worth its exact gradient."""
LEAST_RECORD_WEIGHT = 0.6
"""Of the usual one. Above half, so that two readings of one record cannot share its weight."""
LEAST_OF_CLEAREST = 0.85
"""After one step all records weigh the same, and the clearest tokens overstate that a little."""
DOUBT, MARGIN = 4.0, 3
"""The z-score from which a token is doubtful, and how many tokens before it are read again."""
USELESS, MOSTLY_READ, ROUNDING = 0.9, 0.4, 0.02
"""Energy shares. Above the first, another method's records are false. Above the second, fragments
add to the records. Rounding in 16-bit files, or in Adam's step, leaves the last."""

# The pursuit: passes that judge readings by their log-odds

USUAL_OF_CLEAREST = 0.7
"""The clearest record is among the heaviest, and the usual weight is this much of its own."""
PIECE_LOG_ODDS, VALLEY, LEAD_IN = 12.0, 12.0, 2
"""The nats that a piece of a reading needs, those whose loss ends it, and the tokens before it."""
REREAD_EVERY, REREAD_WIDTH = 4, 8
"""Reading known records again mends some of their words, and finds no new one."""
ROUGHLY_LEFT = 0.5
"""The least energy share that such readings are said to leave. They never explain an update."""

# Known forms

FORM_BEAM = 8
"""Wider than usual, as digits' terms are much alike."""
FORM_WEIGHT = 0.4
"""Of the clearest tokens', which are fixed ones and have the weight of all their records."""
FORM_LOG_ODDS = 10.0
"""The least for a form's wording, and for a record's fields against the model's guess at them."""
