"""The constants that can change the result of a fit.

The exception is the limits of the approximate scoring in `_scoring_kernels`. numba compiles them into its cache, which
is keyed by the content of that file, so they are defined there.
"""

import numpy as np

# The size of the data

# Up to this many entries, one task can hold the data, and iterations are cheap enough for soft assignments, annealing
# and split-merge refinement. Larger data gets hard EM and few iterations.
SMALL_DATA_MAX_ENTRIES = 1_000_000
# The clusters among which a transaction of small data divides its weight. More made no difference.
SOFT_SLOT_COUNT = 3
# On large data, an (item, cluster) count from fewer transactions is dropped, which removes most postings.
LARGE_DATA_MIN_SUPPORT = 2

# Entry weights: each entry of a transaction of length L weighs (L - LENGTH_DISCOUNT) / L ** LENGTH_EXPONENT

# A transaction of one item says almost nothing about co-occurrence.
LENGTH_DISCOUNT = 0.9
# A long transaction must not dominate the counts.
LENGTH_EXPONENT = 1.5
# The weight of an average entry. Weights are integers, so their sums do not depend on the partitioning.
WEIGHT_UNIT = 256
MAX_ENTRY_WEIGHT = 2**20

# The Dirichlet prior on each cluster's item distribution

# The prior's mean is proportional to count ** (1 - PRIOR_FLATTENING). At 0 it would discount frequent items, which
# often define the topic.
PRIOR_FLATTENING = 0.3
# The prior's strength per entry and per member of an average cluster. The smaller product applies.
PRIOR_STRENGTH_PER_ENTRY = 2
PRIOR_STRENGTH_PER_MEMBER = 18
# The strength is at most this multiple of the smoothing that scores best on the validation set. More would erase the
# small clusters of well-separated data.
MAX_PRIOR_STRENGTH_RATIO = 64

# The background: a component with the overall item frequencies, whose transactions get no cluster

# The background competes like a cluster with this share of the transactions.
BACKGROUND_SHARE = 0.05
# The coefficient of a log mixing proportion in a score. At 1, weak evidence would always lose to the background.
MIXING_PROPORTION_WEIGHT = 1 / 3
# Beyond this many clusters, the best score grows with their number by chance alone.
CHANCE_MATCH_CLUSTER_COUNT = 100

# The E-step

# The cells of each dense table of the model; both take 32 MB together. Which items get a dense row decides the order
# of the floating-point sums, and which clusters are candidates.
MAX_DENSE_CELLS = 4_000_000
# With few clusters, a dense row is faster than a posting list if one cluster in this many has the item.
DENSE_ROW_CLUSTER_RATIO = 32
# On large data, a transaction is not scored again while its margin exceeds this and half of its score.
CERTAIN_MARGIN = 10
# Scores are clipped to this before they are weighted.
SCORE_FLOOR = -1e4

# Annealing

# A high temperature lets neighbouring clusters exchange members. Cooling to FINAL_TEMPERATURE then sharpens them.
INITIAL_TEMPERATURE = 0.8
FINAL_TEMPERATURE = 0.2
# In effect 0, which gives hard assignments.
MIN_TEMPERATURE = 1e-6
# The temperature is multiplied by length ** this. Margins grow about as the square root of the length, so long and
# short transactions then get equally soft assignments.
TEMPERATURE_LENGTH_EXPONENT = 0.4
# An iteration costs entries * (clusters + ENTRY_COST), since reading an entry costs as much as scoring 40 clusters.
ENTRY_COST = 40
# Above this cost, about 20 ms, iterations count as expensive.
MAX_CHEAP_ITERATION_COST = 6e7
# The iterations after initialization, after an elimination step, and while cooling.
CHEAP_ITERATION_COUNTS = (4, 2, 5)
EXPENSIVE_ITERATION_COUNTS = (2, 1, 3)
# The share of the clusters that remain after an elimination step.
CHEAP_RETENTION_RATIO = 0.7
EXPENSIVE_RETENTION_RATIO = 0.65
LARGE_DATA_RETENTION_RATIO = 0.5

# Convergence of the final hard EM

MAX_FINAL_ITERATIONS = 8
# EM has converged when a smaller share of the transactions changes cluster.
CONVERGENCE_TOLERANCE = 0.0005

# Initialization

# For each target cluster, EM starts from this many of CLOPE's clusters, and from as many anchor items.
INITIAL_CLUSTERS_PER_TARGET = 2.5
# A cluster of CLOPE's that exceeds this multiple of the target's average size is not used as a seed.
MAX_SEED_SIZE_RATIO = 4
# The target is this multiple of the selected count. Selection may miss clusters, and the search prunes redundant ones.
TARGET_COUNT_SLACK = 1.1
# The search runs on a sample of large data if the sample has this many transactions for each cluster.
MIN_SAMPLE_CLUSTER_SIZE = 200
# That sample's expected size as a share of SMALL_DATA_MAX_ENTRIES, so that it is small data despite sampling noise.
SAMPLE_SIZE_MARGIN = 0.98

# Backward elimination

# A cluster needs this many members, and this share of the average size.
MIN_CLUSTER_SIZE = 5
MIN_CLUSTER_SIZE_RATIO = 1 / 20
# A cluster's removal loss is its total margin over weight ** this. At 0, small true clusters are removed first, and at
# 1 large diffuse ones.
REMOVAL_LOSS_EXPONENT = 0.8
# A cluster whose margin is under this share of its score duplicates another.
DUPLICATE_MARGIN_RATIO = 0.08
# Beyond CHANCE_MATCH_CLUSTER_COUNT clusters, so does one whose margin is under this share of its score, if more than
# RUNNER_UP_MAJORITY of its members have the same runner-up. A warm start merges new clusters at the same ratio.
NEAR_DUPLICATE_MARGIN_RATIO = 0.33
RUNNER_UP_MAJORITY = 0.7
# Likewise, a cluster is spurious if its margin per unit of weight is under this share of the quantile among all.
SPURIOUS_MARGIN_RATIO = 0.25
REFERENCE_MARGIN_QUANTILE = 0.75
# If this share of the clusters is redundant, an elimination step removes only those.
MIN_REDUNDANT_SHARE = 0.1

# Split-merge refinement

# At most this many cycles, and no more than the budget divided by an iteration's cost, which takes about a second.
MAX_REFINEMENT_CYCLES = 4
REFINEMENT_COST_BUDGET = 1e8
# Attempts to reach an exact cluster count by splitting. All fail only if the transactions are all alike.
MAX_SPLIT_ATTEMPTS = 15
# Only the first attempts are followed by EM iterations, which merge halves that have no reason to differ.
SPLIT_ATTEMPTS_WITH_EM = 5
ITERATIONS_AFTER_SPLIT = 2

# The validation set

# The share of the transactions that is held out, and the most entries. More would cost as much as the fit itself.
VALIDATION_SHARE = 0.2
MAX_VALIDATION_ENTRIES = 200_000
# With fewer transactions, differences between scores are noise.
MIN_VALIDATION_TRANSACTIONS = 30
# A longer transaction is a bot, and would use up MAX_VALIDATION_ENTRIES.
MAX_VALIDATION_LENGTH = 2000
# A transaction's items are hidden in this many folds, one at a time.
FOLD_COUNT = 5
# Strengths of smoothing towards the overall item frequencies. A held-out score uses the one that maximizes it.
SMOOTHING_STRENGTHS = 2.0 ** np.arange(20)

# The validation curve, which selects the cluster count

# The share of large data that the curve is not fitted on. Its clusters show in the other half.
LARGE_DATA_EXCLUDED_SHARE = 0.5
# The curve starts at this multiple of sqrt(transactions) clusters, within this range of average cluster sizes. Smaller
# clusters are not worth reading.
START_CLUSTERS_PER_SQRT = 6
START_MIN_AVERAGE_SIZE = 16
START_MAX_AVERAGE_SIZE = 64
# How often the initial clusters are split, where there are too few items to anchor enough of them.
MAX_INITIAL_SPLITS = 3
# A drop of this share of the best score, or of this many bits, ends the curve: fewer clusters will not recover.
LARGE_DROP_RATIO = 0.1
LARGE_DROP_BITS = 0.2
# A count whose score drops by less than this share is acceptable for a warm start.
SMALL_DROP_RATIO = 0.03
# A drop of fewer standard errors is not significant.
DROP_STANDARD_ERRORS = 3
# A drop that exceeds a large one by this many standard errors is a cliff, whose edge is the true count.
CLIFF_STANDARD_ERRORS = 2
# Scores within this many standard errors, or this share, of the best are tied. The smallest count wins.
TIE_STANDARD_ERRORS = 0.5
TIE_SCORE_RATIO = 0.005
# Without a cliff, the curve is smoothed. Its knee is the count that reaches KNEE_SCORE_RATIO of the peak's score, and
# the peak lies at about PEAK_TO_KNEE_RATIO times that count.
CURVE_SMOOTHING_WINDOW = (0.25, 0.5, 0.25)
KNEE_SCORE_RATIO = 0.93
PEAK_TO_KNEE_RATIO = 2.6
# On large data, a point of the curve with up to this multiple of the target count serves as the reference clustering.
MAX_REFERENCE_COUNT_RATIO = 1.3
# A cluster is stable if its Jaccard index with a cluster of the reference clustering reaches this.
MIN_STABLE_JACCARD = 0.6

# The hierarchy

# The groups at the top level, which one slide can show, and about how many groups of a level form one of the next.
TOP_LEVEL_GROUP_COUNT = 10
BRANCHING_FACTOR = 3
# The rest of a group must score this share of the clusters' own bits, and this many standard errors. Groups of
# independent topics score below 0, and the share excludes groups that are real but too weak to name.
MIN_LEVEL_SCORE_RATIO = 0.02
LEVEL_STANDARD_ERRORS = 3

# Calibration of the confidence

# The clusters that get a posterior of their own. The others share one.
POSTERIOR_CLUSTER_COUNT = 8
# The grid of temperatures lies on both sides of 1: smoothing understates evidence, and correlated items overstate it.
CALIBRATION_TEMPERATURES = np.geomspace(0.2, 3.2, 25)
CALIBRATION_LENGTH_EXPONENTS = (0, 0.25, 0.5)
# Enough to fit two numbers.
MAX_CALIBRATION_TRANSACTIONS = 4000
# Added to the likelihood ratio of two halves, because a few transactions do have two topics.
AGREEMENT_FLOOR = 0.001

# Warm start from a previous result

# If the item counts differ by no more than this share of the entries, the data counts as unchanged.
MAX_UNCHANGED_DRIFT = 0.002
# An item is new if its share of the entries has grown by this factor. A transaction is new if half of its items are.
NEW_ITEM_GROWTH = 4
# The share of the transactions that a new cluster needs if the cluster count is fixed or capped.
MIN_NEW_CLUSTER_SHARE = 0.005
# Rounds of merging new clusters. Each at least halves the fragments of a new topic.
MAX_MERGE_ROUNDS = 4
# The relative gain in log-likelihood that a refinement needs, since it moves transactions between clusters.
MIN_WARM_START_IMPROVEMENT = 0.025
# The previous count stays while it is within this factor of the acceptable range. The curve's points lie about twice
# this far apart.
CLUSTER_COUNT_TOLERANCE = 1.2

# Matching clusters with those of a previous result

# A cluster keeps its number while this share of its original top items is among its present ones, of which this
# multiple of the usual number is searched.
MIN_RETAINED_ITEM_SHARE = 1 / 3
MATCHING_ITEMS_FACTOR = 3
# A cluster has changed if its size has by this share, or if most of this many top items have.
SIZE_CHANGE_RATIO = 0.2
CHANGE_TOP_ITEM_COUNT = 5

# Salts, which make the hash-based random choices independent

VALIDATION_SALT = 2001
FOLD_SALT = 2002
SAMPLE_SALT = 2003
SPLIT_ATTEMPT_SALT = 100
