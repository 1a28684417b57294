"""Constants that affect only speed and how much is decided. No value of one can make a proof wrong."""

# Generators and their kernels
CHUNK_BYTES = {"cpu": 96e6, "cuda": 1e9}  # at its widest layer; smaller chunks spend their time in calls to torch
MOST_CHUNKS = 50_000  # in one layer: a set that needs more is too wide
MOST_RECOMPUTED = 20_000  # generators; past this, reading rows costs too much
ERROR_VARIABLES = 1024  # the most new variables for one layer's errors
REMAINDER_SHARE = 4e-6  # of the output's size: what one layer's remainder may add to it
POINT_ENTRIES = 2**20  # the most entries in one block of an input's generators
KERNEL_BYTES = {"cpu": 2**20, "cuda": 2**28}  # of a kernel's temporaries; on a CPU, what the second cache holds
KEPT_INDICES = 1024  # small tables of slices and offsets, for the shapes of window that were met last
TOEPLITZ_ENTRIES = 2**18  # the most in a matrix that maps a whole window through a convolution
TOEPLITZ_WINDOWS = 24  # in one block, that repay building such a matrix
THINNEST_SLAB = 4  # planes of a large window in one product; thinner slabs would mostly copy their neighbours
ONEDNN_CHANNELS = 16  # inputs and outputs, with which a convolution fills oneDNN's vectors
SHORT_ROW = 8  # cells: a window with shorter rows goes to oneDNN, however few its channels
ONEDNN_WINDOWS = 16  # in one block, that repay the time in which oneDNN compiles a kernel
ONEDNN_PRODUCTS = 2e7  # multiplications that repay it too
ONEDNN_BATCHES = 2  # times `KERNEL_BYTES`, since each call also reorders the weights
READ_SHARE = 0.6  # of its input windows: a convolution that reads less crops them first
SMALL_WINDOW = 6  # times smaller than its tensor; a larger one is faster in a dense product
SHORT_RUN = 16  # entries that lie side by side behind a resampled axis
CURVE_KNOTS = 16  # at which a curve is compared with its chord
# The most entries of the matrices that bound a product of two tensors; past it, boxes are used.
ELLIPSOID_ENTRIES = 2**22
SMALL_NETWORK = 2500  # neurons: float64 costs little here, and such networks are asked about very wide sets
FEW_CROSSINGS = 32  # with fewer before a layer, cheap ranges are nearly tight
MANY_CROSSINGS = 10_000  # past which CROWN is faster than a star, on a shallow network
CROWN_NEURON_FACTOR = 8  # a network needs so many times `MANY_CROSSINGS` neurons for CROWN to replace a star early
NEURONS_PER_CROSSING = 5  # a star in which more than one in so many neurons crosses is given up
ALWAYS_ALLOWED_CROSSINGS = 20_000  # but not one with fewer crossings than this

# Previews
# The most input variables that a preview keeps; where those are few, they move the output far more than all others.
PREVIEW_VARIABLES = 32
ENTRY_COST = 100  # multiplications that take as long as writing and reading one entry
PREVIEW_COST = 7  # dense generators that take as long as a preview
KEPT_COST = 0.3  # the further cost of each variable that it keeps, which is low since most join the box on the way
MOSTLY_BOX_SHARE = 0.7  # of a preview's radius: once its remainder has so much, it drops its generators
MANY_ROWS = 500  # with fewer variables than this, a layer's rows cost too little to count
LEAST_PREVIEW_COST = 3e9  # multiplications that take as long as the smallest preview
PREVIEW_BYTES = 48  # for each entry of the largest tensor ahead

# Bounds
DUAL_ENTRIES = 2**21  # of one batch of rows, which then stays in the cache
SWEEP_VALUES = 2**24  # kinks times rows, in one batch
MOST_CROWN_ENTRIES = 1e10  # in the rows of all neurons
CROWN_ENTRIES = 2**21  # of one batch of rows
CROWN_EFFORTS = (0.999, 0), (0.8, 2), (0.97, 4), (1.0, 10)  # in each of a goal's rounds: share of gaps, and steps
CROWN_GOAL_STEPS = 6  # further steps on the goal's own α
FEWEST_CROWN_GOALS = 8  # the fewest goals that are queued for one round
MOST_CROWN_GOALS = 32
CROWN_ROUND_PENALTY = 3.0  # each round that a goal has had multiplies its distance from a proof, in that queue
LP_ROWS_PER_JOB = 512  # so that a warm start pays for building the LP
SOLVER_NEAR = 0.02  # of a goal's radius: a dual bound further below zero than this is not worth a solver
SOLVER_ENTRIES = 2e6  # of the predicate, past which a solver is too slow
SOLVER_STEP_FACTOR = 3  # before a solver, goals get this many times the steps of ascent that ranges got
FEWEST_SOLVER_STEPS = 30  # and at least so many

# A star's effort on its neurons' ranges, in steps of dual ascent. "Constrained" sets have halfspaces.
RANGE_STEPS = 2
CONSTRAINED_RANGE_STEPS = 20
LIGHT_CONSTRAINED_STEPS = 3  # for the first star of a set that is not affine
MOST_RANGE_WORK = 6e10  # rows times predicate entries, past which a layer's ranges get no ascent
LIGHT_RANGE_WORK = 5e8  # that limit for the first star of a set that is not affine
RETRIES = ((4, 0.2),)  # each further star's steps, and the shortfall in radii below which it is tried
CONSTRAINED_RETRIES = (20, 0.55), (100, 0.12)
STAR_MEMORY_SHARE = 0.52  # of the free memory, for generators and rows; gaps and temporaries take the rest

# The cascade's work on goals
GOAL_ROW_COPIES = 24  # one batch of goals' rows must fit so many times in a star's memory
KEPT_GOAL_BATCHES = 2  # batches of open goals that go on to branching
FIRST_DUAL_STEPS = 3  # steps of the short ascent that all goals get
DUAL_STEPS = 12  # steps of the long ascent
CONSTRAINED_DUAL_STEPS = 60  # the same, with halfspaces or with goals of several rows
FIRST_DESCENT_STEPS = 2  # towards a witness, after the short ascent
DESCENT_STEPS = 12  # after the long one
MOST_CANDIDATES = 512  # the most points of one descent, from which witnesses are chosen
TIE_DEPTH = 3  # slacks: a goal that nearly holds somewhere, and is bounded within so many of zero, is a tie
HOPELESS_DEPTH = 0.5  # of a goal's least value: a bound further below zero is not worth more steps

# The semidefinite relaxation
SDP_CROSSINGS = 1500  # the most in one program
MOST_SDP_ENTRIES = 2**25  # of one program
SDP_GAIN = 0.7  # a program wins back about this share of what its crossings take from a zonotope's bound
SDP_GROWTH = 1.4  # the least factor on the crossings of a program that is tried again
SDP_ENTRIES = 2**21  # of the programs that are solved together
SDP_STEPS = 60
SDP_RANK = 8  # entries of each variable's vector
SDP_RATE = 0.5  # the first step size of the search for a program's vectors
SDP_DUAL_RATE = 0.1  # the step size of its multipliers
SDP_PENALTY = 1.0  # the weight of its broken constraints
SDP_POLISH = 16  # steps that settle the vectors under the last multipliers
SDP_SURPLUSES = 0.02, 0.06, 0.15, 0.35, 0.8, 2.0  # by which the weights of `v² <= 1` are raised in turn

# Witnesses
PASSES_FOR_AN_INPUT = 40  # one more real input is tried for every so many passes in the proof's forecast
PASSES_FOR_A_PGD_RUN = 600  # the same for one more run of PGD, which takes some 50 passes
MANY_TO_OBSERVE = 10_000  # parameters: with more, all inputs are tried before the kinks are counted
FEW_TO_OBSERVE = 150  # parameters: with fewer on a quick network, counting kinks costs a good part of the proof
QUICK_NETWORK = 2.5e6  # entries of all tensors
MOST_INPUTS = 32  # that are tried before any star
MOST_PGD_RUNS = 3  # before any star
STARLESS_PGD_RUNS = 16  # further runs, if the set gets no star
LONG_PGD_STEPS = 40  # steps of each of those runs, if one witness is enough
MOVED_INPUTS = 96  # real inputs for a moved volume, whose stars are slow
LINE_INPUTS = 8  # real inputs for one parameter, where the two ends flip nearly all that flips
FIRST_PGD_STEPS = 10  # steps of each run before any star
PGD_NEURONS = 500_000  # over all restarts
MOST_PGD_RESTARTS = 64  # in one run
PGD_TARGETS = 4  # the nearest questions, over which the restarts are spread if one witness is enough
PGD_SCALE_RANK = 200  # otherwise the loss is scaled to the nearest one in so many distances
LAST_PGD_STEP = 0.05  # the share of its first step's length to which a run's steps shrink
LAST_DESCENT_STEP = 0.02  # that share for a descent on the network of crossings
DESCENT_AGILITY = 0.7  # the weight of each new gradient in such a descent's momentum
RESTART_ENTRIES = 2**19  # variables times points, in one batch
FEWEST_RESTARTS = 16  # points in one batch
MOST_RESTARTS = 4096
DESCENDING_SHARE = 1 / 16  # the share of the points that go on to a descent
CLIMB_STEPS = 300  # of the first run of a search without gradients; later runs are longer
ATTACK_STEPS = 40  # of the shortest run of gradient descent through jumps
ATTACK_ENTRIES = 1_000_000  # of all tensors, over the starts that run together
FEWEST_ATTACK_STARTS = 2
ATTACK_MOMENTUM = 0.9
NUDGE = 1e-7  # of a constraint's range: how far inside it a solver's point is moved

# Branch and bound
FEW_PARAMETERS = 12  # up to this many, halving boxes narrows a set in reasonable time
HALVINGS_PER_PARAMETER = 12  # of a box, after which smaller boxes are not expected to help
FEW_KINKS = 200  # for one star, on any network
KINK_FACTOR = 12  # times the cube root of the neurons: the kinks for one star, or `cheap_kinks`
MOVED_LINE_KINKS = 3  # for one star of a set that is not affine and has one parameter, in units of `cheap_kinks`
MOVED_BOX_KINKS = 4.5  # for one of several parameters
LEAST_INFLUENCE = 0.1  # of the mean influence, which is added to each parameter's in choosing where to halve a box
PIECE_PASSES = 130  # the passes that the cones of the kinks may cost, in one piece of a one-parameter range
GRID_PARAMETERS = 4  # up to this many, a box with too many kinks is cut into a grid before any star
CELL_KINKS = 4  # along all sides of one cell, in units of `cheap_kinks`
MOST_CELLS = 1024  # of that grid
CROWD = 1.6  # crossings of the first ReLU that each parameter allows, in units of `cheap_kinks`
NARROWEST = 2.0**-26  # of a parameter's range: float32 tells no finer boxes apart
TINY_NETWORK = 400  # ReLUs, products and waves: with so few, boxes are bounded in batches, without stars
BOX_ENTRIES = 2**19  # quantities times parameters times boxes, in one such batch
FEWEST_BOXES = 16  # in one such batch
SLOPE_BLAME = 0.1  # how much a goal's slope counts beside its error, in choosing where to cut such a box
HOPELESS_SHARE = 0.08  # of all ReLUs: where more switch between a box's ends, its star seldom proves anything
FEWEST_HOPELESS_KINKS = 200  # but a box with fewer kinks than this always gets its star
WIDE_SLACK = 4  # times a point's slack: above this, smaller boxes are worth their new stars
NEAR_SLACKS = 3  # a goal that comes this near to holding is not worth branching on with a wide slack
SLACK_DOMAINS = 1024  # the domains whose slack is worked out at once
FIRST_TURN_SECONDS = 0.1  # for each goal
TURN_GROWTH = 4.0  # from one round of turns to the next
RESTART_SHARE = 0.25  # of one goal's turn, for random starts
MOST_CORNER_PARAMETERS = 64  # the most parameters for the search over corners, whose tree doubles with each
EVEN_CORNER_PARAMETERS = 36  # with so many, the corners get as much time as branching
PARAMETERS_PER_DOUBLING = 3  # their time doubles with every so many parameters fewer
MOST_CORNER_DOUBLINGS = 4
CORNER_DESCENT_STEPS = 6  # towards each goal's worst point, before the search over corners
HARDNESS_STEP = 1.5  # goals share a tree over corners if the logarithms of their gaps fall in one step of this size
REFERENCE_MOVES = 0.5, 1.0  # of the way to a goal's worst point, where its convex bound is made tight on each retry
PRUNED_SHARE = 0.85  # a convex bound drops its unused residuals once it uses less than this share
CONVEX_BOUND_COPIES = 3  # matrices of variables² entries
FACES_AT_ONCE = 16  # enough for a matrix product, and few enough to prune for
BRANCHING_ENTRIES = 2**18  # variables times domains, in one batch
BRANCHING_STEPS = 8  # of dual ascent on each domain
BRANCHING_RATE = 0.3  # the first step size of that ascent
FIRST_TIGHTENING_STEPS = 3  # of ascent on the ranges of the root domain
TIGHTENING_STEPS = 1  # on those of later domains
BATCHES_PER_DESCENT = 4  # of domains, between two searches for a witness
DESCENDING_DOMAINS = 32  # the domains from which such a search starts
DOMAIN_DESCENT_STEPS = 3
LINEAR_GAP = 1e-3  # of the slack: a domain whose ReLUs give away less goes to an LP solver
FEW_UNSTABLE = 4  # crossing ReLUs, up to which a domain is split on a ReLU and not on a parameter
SPLIT_CANDIDATES = 3  # ReLUs that are tried for each split
STEPS_FOR_AN_LP = 400  # of ascent, where a certificate needs multipliers for a domain that a solver would close
PLAINLY_EMPTY = 1e-4  # of a range: by so much its ends must cross, for the checker to find a domain empty too

# The forecast, in passes of one plain tensor through the graph. Fitted to the rows of docs/benchmarks.md.
STAR_PASSES = 8  # for a star's anchor, drift and previews
FIRST_STAR_PASSES = 20  # more, to prepare its kernels
SMOOTH_PASSES = 100  # for the error variables of each smooth layer, in all stars: short pieces need few
KEPT_ON_A_LINE = 0.13  # the share of the generators' work that previews leave, with one parameter
KEPT_IN_A_BOX = 0.9  # that share with several parameters
KEPT_AMONG_FLIPS = 0.45  # that share where voxels flip all over the volume
FAR_BEYOND = 3  # times the timeout: a forecast above this is said at once

# Certified gain
GAIN_PASSES = 600  # the forecast number of passes for one piece
# The fewest entries in all tensors; on a smaller network, the probes' overhead costs more than any star.
LEAST_ENTRIES = 1e6
PIECE_SHARE = 0.013  # the share of the ReLUs that may switch in one piece
FEW_NEURONS = 1e5  # a network with fewer ReLUs counts as having so many, for `PIECE_SHARE`
EXACT_STAR = 2.5  # an exact star leaves less unknown, so it may cost this many times as much as the certified gain
LITTLE_PROVED = 0.5  # a star hands over to the gain if it leaves more than this share of its own questions
FEW_LEFT = 0.01  # for a star to hand over, it must also leave more than this share of all questions
GAIN_HALVINGS = 6  # the most halvings of a piece that gets no certificate, or leaves questions open
# Two terms of a sum are separate branches if they have less than this share of their nonlinear layers in common.
SHARED_LAYERS = 0.2
OUTLOOK_STEPS = 4  # the number of steps between the first passes, which show which margins are near zero
NEAR_GOALS = 20_000  # the most goals that are followed step by step
NEAR_SHARE = 0.25  # only margins within this share of the outputs' root mean square of zero are followed
PRICES = 3, 12, 50, 200  # the passes that one more proved goal is worth, in each round of refinement
NEED_ROOM = 1.25  # the radius that a margin needs is divided by this, since a step may exceed its planned radius
OVERLAPPING = 16  # the most branches whose errors are assumed to add up at one voxel
MOST_REFINED = 600  # the most passes in one round of refinement
PLANNED_TIME = 0.8  # the share of a piece's fair time that its steps are planned to fill
TIED_SLACKS = 2  # a margin that comes within so many slacks of zero is not worth a new certificate
MOST_TIE_REPLAYS = 16  # the most positions that are replayed for margins that are positive but within the slack
COURSE_ENTRIES = 2**21  # goals times steps, in one batch
SURVEY_STEPS = 16  # the number of steps between the passes whose ranges the pilot works on
SPARE_RANGE = 1.0  # divided by `SURVEY_STEPS`, the share by which a neuron's range may grow after the survey
FLICKER_ULPS = 8  # how far rounding may move a range in a later pass, in ulps of the channel's largest value
# A smooth layer's pad, as a multiple of a ReLU's: a wider box costs it little, and all its entries must fit.
SMOOTH_PAD = 2.0
NORMALISE_PAD = 0.6  # a normalisation's pad, as a multiple of a ReLU's: few probes measure its watched errors well
MOST_POOL_TAPS = 27  # the most entries in one pooling window; a larger MaxPool becomes several
# The factor on the expected defect of a tie in a pool, so that it is not underrated up to some 150 steps.
TIE_WEIGHT = 200
EVEN_SHARE = 0.05  # the share of their mean that is added to sizes that are only estimated
FAINT = 1e-7  # the least effect on the outputs that a term is assumed to have, as a share of all terms' effect
AIMED_GAIN = 0.55  # the gain that the pilot aims for
AIMED_PUSH = 2.0  # at `AIMED_GAIN`, the pilot gives up so many percent of the bound for one percent of gain
GAIN_POWER = 8  # the pilot's penalty on the gain grows with this power of it
MOST_PUSH = 30.0  # the most percent of the bound that the pilot gives up for one percent of gain
BULK_WEIGHT = 0.5  # the weight of the Frobenius norm in the pilot's objective, which keeps unseen modes small
BULK_ROUNDS = 2  # rounds that lower the Frobenius norm, before any power iteration
MODE_STIFFNESS = 0.7  # the factor on a change of the log weights, in the model of how a mode's gain responds
KEPT_MODES = 12  # the number of earlier modes from power iteration that the pilot keeps
FORGETTING = 0.985  # the factor on an older mode's gain, in each round
INERTIA = 1.0  # the penalty on moving the weights' logarithms
LONGEST_MOVE = 2.0  # the largest change of a weight's logarithm in one round
BARE_ROUNDS = 4  # rounds of power iteration before there are pads
PADDED_ROUNDS = 3  # rounds of power iteration after each choice of pads
SETTLED_GAIN = 0.66  # while the estimated gain is above this, power iteration and reweighting go on
USABLE_GAIN = 0.78  # if the estimated gain is above this, certifying is not tried
FIRST_SKETCHES = 4  # probes from which the first pads are chosen
LATER_SKETCHES = 10  # probes that check and improve the pads
MOST_RETAKES = 4  # the most rounds of redoing the steps that a lower allowance has left too wide
MOST_SPARE_PAD = 2.5  # the largest factor by which pads exceed what the steps need, where they add little to the gain
# Pads that grow by a larger factor from one choice to the next are diverging, so the steps are doubled.
PAD_GROWTH = 1.7
HOPELESS_GROWTH = 100  # if pads grow by a larger factor, more steps do not help, and the pilot gives up
# A pad, in units of its row's estimated norm times `|d|`: the factor of 64 probes, the feedback, and a reserve.
PAD_FOR_A_DEFECT = 12.0
PAD_OF_WIDTH = 1.8  # a layer's mean pad is harmless up to this multiple of its mean range
PAD_OF_SIZE = 0.004  # the share of a layer's mean magnitude that is added to its harmless pad
FEWEST_STEPS = 48  # the fewest steps that the pilot plans for; fewer save little beside the probes
MOST_STEPS = 520  # the most steps that the pilot plans for; more cost as much as two halves of the piece would
# The numbers of probes to choose from for the rows; more give a smaller factor, and so longer steps.
ROW_PROBES = 48, 64, 96, 128
# The number of Lanczos runs; with fewer, the component assumed of each start comes near the rounding error.
GAIN_STARTS = 6
STEP_AIM = 0.8  # a step aims at this share of the largest defect that it may have
STEP_LENIENCE = 1.25  # a step is redone if its radius exceeds the one wanted for its margins by a larger factor
SWEEP_OVERRUN = 4  # a sweep is given up if it takes more than this multiple of its forecast passes
SPARE_PASSES = 40  # passes that a sweep may take beyond the limit of `SWEEP_OVERRUN`
STIR = 0.3  # the length of the noise that is added to the unit vector of power iteration
STIRRED_ENTRIES = 2**19  # the most entries of a port that gets noise in power iteration
GAIN_ROOM = 0.5  # Lanczos stops at a bound that lies this share of the way from its estimate of the gain to 1
HOPELESS_GAIN = 0.9  # once the estimated gain passes this, the piece is given up
MOST_LANCZOS_STEPS = 60
PROBE_ENTRIES = 2**21  # the most entries of the largest tensor, over one batch of probes

# Scheduling
HALVINGS_IN_TURN = 10  # of one piece of a line, before the pieces further from the clean image get theirs
FORK_SECONDS = 1.5  # the backlog, in seconds as judged by the last job, from which forking pays
CHECKPOINT_SECONDS = 2.0  # a shorter run that finishes writes nothing
WORK_PER_SAVE = 30  # seconds of work for each second of writing
SECONDS_BETWEEN_REPORTS = 0.25  # of progress
WORK_PER_REPORT = 50  # seconds of work for each second of reporting progress
OPENING_OVERTIME = 2.0  # seconds past the deadline in which a lone tile may still run its first input
TURN_SHARE = 0.5  # of the time left, which is divided by the number of other tiles' waiting units to give a job's share
STAR_TIME_FACTOR = 2  # a job may exceed its share, up to this multiple of the time that its first star took
FORK_ROOM = 2  # times the bytes of a star without generators, that a forked process must have
CORES_PER_FORK = 3  # if memory leaves each process this many cores or more, threads do better than forks
SHORTAGE_SHRINK = 0.6  # the share of the memory for batches that is kept after running out
SHORTAGE_HALVINGS = 8  # of one frontier's boxes after running out of memory, before it gives up

# A proof's plan, before its kinks are counted.
MULTIPLICATIONS_PER_SECOND = 3e10  # of one onnxruntime thread
USUAL_PROOF_PASSES = 400
QUICK_PASS_SECONDS = 2.0  # up to which a dry run waits for the engine's own forecast
PROOF_BYTES_PER_SECOND = 2e8  # of work, until --memory is reached
