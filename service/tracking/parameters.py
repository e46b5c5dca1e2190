"""The tuned constants of tracking, in one namespace for each component.

Names end in their unit. `LOG_ODDS` is a natural logarithm of a likelihood ratio, `SHARE` and `RATE`
are fractions from 0 to 1, and `WINDOW` is a number of samples that are kept or averaged.
After a change, run `tests/benchmarks/tracking.py`: most of these guard against rare errors.
"""


class Matching:
    """Comparison of two readings (`matching.py`)."""

    # An identity is accepted at odds of 22,000 to 1, because a wrong one mixes two histories.
    CERTAIN_LOG_ODDS = 10.0
    # A single link counts as recognized from this similarity on.
    RECOGNIZED_LOG_ODDS = 2.5
    # From this recognition rate on, a descriptor that does not match is evidence against a link.
    DISTINCT_RECOGNITION_RATE = 0.5
    # Below that, so that links have to prove distinct before a mismatch counts.
    INITIAL_RECOGNITION_RATE = 0.3
    # Where a match is searched for before any rate has been measured.
    ASSUMED_RECOGNITION_RATE = 0.8
    # The bounds keep a learned rate able to recover, and cap the weight of one mismatch.
    RECOGNITION_RATE_RANGE = 0.02, 0.85
    # Similarity is slope x (dot product - neutral), capped. The descriptors of two different links
    # reach a dot product of 0.3 once in 100.
    SIMILARITY_SLOPE_LOG_ODDS = 18.0
    NEUTRAL_DOT_PRODUCT = 0.27
    MAX_SIMILARITY_LOG_ODDS = 7.0
    # Readings of a link that has changed or was badly measured. It caps the weight of one length.
    OUTLIER_SHARE = 0.005
    # The width of the range in which the length of such an outlier lies.
    OUTLIER_RANGE_PITCHES = 0.1
    # The difference between two passes of a link, in their stated standard deviations. It is under
    # 1 because dirt on a pin causes the same error each time.
    INITIAL_REPEATABILITY_SIGMAS = 0.8
    MIN_REPEATABILITY_SIGMAS = 0.4
    # The floor of a length's u: a frame's only outer link reads exactly one pitch, by definition.
    MIN_U_PITCHES = 0.001
    # The same for a length that no outer link corrects, and that sway changes between frames.
    UNCORRECTED_U_PITCHES = 0.005


class Odometry:
    """Counting from frame to frame (`odometer.py`)."""

    # The margin by which one move must outweigh all others to be counted.
    MIN_MARGIN_LOG_ODDS = 9.0
    # Evidence that chance alone produces. It is discarded, or it would accumulate over frames.
    NOISE_RANGE_LOG_ODDS = -2.0, 0.5
    # Moves are considered this far past the last link that two frames could share.
    BEYOND_VIEW_PITCHES = 4
    # Links over which the recognition rate between frames is averaged.
    RECOGNITION_WINDOW = 20
    # The weight and the cap of the evidence from outer and inner plates. It decides between an odd
    # and an even move, and must not decide alone.
    OUTERNESS_SLOPE_LOG_ODDS = 15
    MAX_OUTERNESS_LOG_ODDS = 2.5
    # A move this close to the predicted one is steady. A lone pin that could be a bolt needs one.
    STEADY_TOLERANCE_PITCHES = 0.1
    # Up to this move in one frame, the pins' positions alone determine it. A short view needs a
    # chain as slow as that, so it is the top speed there unless one is stated.
    MAX_SLOW_MOVE_PITCHES = 0.44
    # Over several frames of a short view, the top speed is this multiple of the highest one counted.
    TOP_SPEED_FACTOR = 3
    MIN_TOP_SPEED_PITCHES_PER_FRAME = 0.03
    # Under this speed the source skips frames, so their times do not give the frame period.
    STATIONARY_PITCHES_PER_FRAME = 0.002
    # Frame periods whose median bridges the bursts of a camera driver's queue.
    PERIOD_WINDOW = 15
    # The reported speed is averaged over the first time, or up to the second for this much travel.
    SPEED_WINDOW_S = 0.5, 5.0
    MIN_SPEED_WINDOW_PITCHES = 0.1


class Motion:
    """The prior of a move (`motion.py`). A step is the normal interval between observations."""

    # Sway and noise can make a move exceed the stated top speed by this much.
    SPEED_TOLERANCE_PITCHES = 0.06
    # The stated top speed may be wrong: the prior of exceeding it, and of continuing to.
    OVERSPEED_LOG_ODDS = -12.0
    CONTINUED_OVERSPEED_LOG_ODDS = -1.0
    # After a longer gap the previous speed predicts nothing.
    MAX_GAP_STEPS = 8
    # Frame intervals whose median is a step, so that evenly dropped frames are no gaps.
    INTERVAL_WINDOW = 5
    # The apparent move of a stationary chain.
    STATIONARY_SIGMA_PITCHES = 0.01
    # With no previous speed: the scale of a move, the share of stationary chains, and the density
    # (per pitch) of a move past the view within one frame.
    INITIAL_SCALE_PITCHES = 3.0
    INITIAL_STATIONARY_SHARE = 0.3
    INITIAL_BEYOND_VIEW_DENSITY = 0.03
    # With a previous speed, the mixture: it holds, drifts, drops to 0, jumps, or leaves the view.
    STEADY_SHARE = 0.9
    DRIFT_SHARE = 0.1
    STOP_SHARE = 0.001
    JUMP_SHARE = 0.0003
    BEYOND_VIEW_DENSITY = 1e-5
    # The widths of those components for one step, to which the measured jitter is added.
    STEADY_SIGMA_PITCHES = 0.05
    STEADY_SIGMA_PER_JITTER = 1.5
    DRIFT_SCALE_PITCHES = 0.2
    JUMP_SCALE_PITCHES = 1.5
    # Those widths shrink with a top speed under one pitch a frame, down to this factor, which is
    # also that of a short view.
    MIN_AGILITY = 0.1
    # Steps over which the jitter is averaged.
    JITTER_WINDOW = 20


class Following:
    """Position in a short view (`view.py`, `pin_trail.py`, `plate_follower.py`)."""

    # Travel with at most three pins in each frame, after which a view counts as short.
    NARROW_TRAVEL_PITCHES = 3
    # Two positions this close are those of one pin.
    PIN_TOLERANCE_PITCHES = 0.15
    # The standard deviation of a pin's position on the trail, from sway and noise.
    TRAIL_SIGMA_PITCHES = 0.003
    # Plates match from this correlation on, over at least this length.
    MIN_CORRELATION = 0.5
    MIN_OVERLAP_PITCHES = 0.4
    # A move that matches worse than another by more than the noise gets evidence against it.
    CORRELATION_NOISE = 0.25
    CORRELATION_SLOPE_LOG_ODDS = 30.0
    # The travel after which perspective and light call for a new keyframe.
    KEYFRAME_PITCHES = 0.25
    # Keyframes over which the static pattern, the gain and the agreement with the pins are averaged.
    LEARNING_WINDOW = 16
    INITIAL_SIGMA_PITCHES = 0.01
    # From the first rate of agreement on, plates measure moves. Under the second, they contradict
    # the assumption of a slow chain.
    TRUSTED_AGREEMENT_RATE = 0.75
    MIN_AGREEMENT_RATE = 0.3


class Scaling:
    """Scale in a short view (`scale_filter.py`). Lengths are in percent of the pitch."""

    # The filter bank: the sway's amplitude and time constant, and the outer links' scatter.
    SWAY_SIGMAS_PCT = 0.04, 0.2, 0.7
    SWAY_FRAMES = 0.5, 2.0, 5.0, 20.0, 100.0
    OUTER_SIGMAS_PCT = 0.15, 0.45
    # No model falls further behind the best, so that it can take over when the sway changes.
    MIN_LOG_WEIGHT = -12.0
    # The outer links' shortfall and the calibration's error, and their change with heat.
    INITIAL_SIGMA_PCT = 1.5
    DRIFT_SIGMA_PCT_PER_LINK = 0.02
    OUTLIER_DENSITY_PER_PCT = 1e-3
    # Consecutive outer links that may be rejected before the scale is taken to have changed.
    MAX_REJECTED_LINKS = 1
    # The differences between two adjacent links that each give one vote on which is the outer one.
    CLEAR_SHORTFALL_PCT = 0.5
    CLEAR_OUTERNESS = 0.5
    MAX_PARITY_VOTES = 3
    # Frames within this travel repeat one error, so only the first few are used.
    MIN_TRAVEL_PITCHES = 0.02
    MAX_REPEATED_FRAMES = 3


class Appearance:
    """Separation of a link's own marks from the view's (`background.py`, `static_pattern.py`)."""

    # Lighting and perspective are about constant within one bin. Passes use the same bins.
    BINS_PER_PITCH = 4
    # Links that are kept for each bin, and compared.
    BACKGROUND_WINDOW = 8
    # Principal components removed: two link types, and the change of each with the view position.
    BACKGROUND_COMPONENTS = 4
    # A residual with a smaller norm is mostly noise, and is not scaled up to unit length.
    FAINT_RESIDUAL_NORM = 0.25
    # Mean similarity by which a move must beat the smallest move of its parity.
    STATIC_MARGIN_LOG_ODDS = 3.0
    # Evidence against a keyframe that proves travel.
    TRAVEL_LOG_ODDS = 6.0
    # A keyframe lasts until the next link of the same parity has nearly reached its position.
    KEYFRAME_PITCHES = 1.9
    KEYFRAME_FRAMES = 5000
    # Two speed estimates this close confirm each other.
    SPEED_AGREEMENT_PITCHES_PER_FRAME = 0.06
    # Moves this close to the proven speed may use descriptors: only one whole-pitch move can be.
    PROVEN_SPEED_PITCHES_PER_FRAME = 0.5


class Passing:
    """Combination of frames into a reading (`passes.py`, `track.py`)."""

    # Frames kept for each bin. They repeat one error, so more add nothing.
    BIN_WINDOW = 5
    # The part of a frame's variance that is the same in every frame: dirt stays on its pin.
    SHARED_VARIANCE_SHARE = 0.4
    # Bins from which a descriptor or a bend is no accident of one position.
    MIN_RELIABLE_BINS = 3
    # Bins in which a pin must be absent to count as missing.
    MIN_MISSING_PIN_BINS = 5
    # A detection this close to a pin's position shows that the pin is there.
    PIN_TOLERANCE_PITCHES = 0.2
    # Two frames whose lengths differ by less confirm each other.
    AGREEMENT_PITCHES = 0.01
    # The excess in a span of hidden pins from which it is assigned to a single link.
    MIN_EXCESS_PITCHES = 0.025
    # Frames whose mean scale correction applies to a link that no frame of a wide view corrects.
    SCALE_WINDOW = 20
    # A mean descriptor is scaled by gain / sqrt(norm), so that faint marks that persist count.
    # The floor limits the amplification of noise.
    DESCRIPTOR_GAIN = 0.93
    MIN_DESCRIPTOR_SQUARED_NORM = 0.2
    # Readings of a track that stay available to the rules: more than the longest section.
    READING_WINDOW = 220
    # Previous links of the same parity against which a link's contrast is measured.
    BRIGHTNESS_WINDOW = 7


class Identification:
    """Alignment of a track with the chain map (`reidentification.py`, `alignment.py`, `aligner.py`)."""

    # A painted link or an index pulse decides alone on any chain, unless the links contradict it.
    REFERENCE_LOG_ODDS = 22.0
    # Priors: the chain exceeded its top speed during an interruption; it was exchanged with no
    # entry in the work log; all its descriptors have changed, as by cleaning.
    OUT_OF_REACH_LOG_ODDS = -15.0
    EXCHANGED_LOG_ODDS = -5.0
    CLEANED_LOG_ODDS = -5.0
    # Added to the u of links that are in view, or have crossed at most half of it. They share the
    # scale of a few outer links, whose heads lie off their axes.
    OPEN_PASS_U_PITCHES = 0.005
    # Added to the reach of the top speed, for the error of the two positions.
    REACH_TOLERANCE_PITCHES = 0.2
    # A chain rarely runs backwards: the penalty for the direction that implies it, and its cap.
    BACKWARD_LOG_ODDS_PER_PITCH = 1.5
    MAX_BACKWARD_LOG_ODDS = 12.0
    # Evidence for another offset at which the current one is dropped.
    SLIP_LOG_ODDS = 8.0
    # Offsets to either side that are compared with the current one.
    MAX_SLIP_LINKS = 40
    # Without this decay, chance alone would eventually contradict a correct offset.
    SLIP_DECAY_LOG_ODDS_PER_LINK = 0.15
    # Travel without a match after which the map is discarded: for a complete map, and for one with
    # little history to lose. With this many stored descriptors, the latter waits one more lap.
    SEARCH_TIMEOUT_LAPS = 3
    SEARCH_TIMEOUT_PITCHES = 8
    MIN_SEARCHABLE_DESCRIPTORS = 8
    # A track keeps the links of the longest search, or of the longest loop, and this many more, so
    # that its two ends can overlap.
    TRACK_MARGIN_LINKS = 100
    # Links round the station among which numbering starts at the best match.
    SEED_WINDOW = 32
    # Numbering stops at unrecognized links. Each adds one miss, up to the cap; a recognized link
    # takes off several, and one with no stored descriptor a fraction.
    MAX_MISSES = 6
    MISSES_CLEARED_BY_MATCH = 3
    MISSES_CLEARED_BY_UNKNOWN = 0.5
    # A new link is at least this much shorter than the worn one that it replaces.
    MIN_REPLACEMENT_SHORTENING_PITCHES = 0.005
    # A splice must leave this many links of the map, or it describes another chain.
    MIN_UNSPLICED_LINKS = 4
    # Relative deviation from the stored contrast within which a link is taken for the painted one.
    PAINT_TOLERANCE_SHARE = 0.35
    # An index pulse further from a whole offset is ambiguous between two links.
    PULSE_TOLERANCE_PITCHES = 0.3
    # Tracks that start-up may need. Later interruptions are reported as uncounted frames, and after
    # the second number the reason for uncertainty says that the links cannot be counted.
    STARTUP_TRACKS = 2
    UNCOUNTABLE_TRACKS = 10


class LoopClosure:
    """Measurement of the loop's length (`loop_closure.py`)."""

    # The shortest loop. Nearer matches are a link's own neighbours.
    MIN_LOOP_LINKS = 8
    # The evidence required beyond log(positions tried). It exceeds `CERTAIN_LOG_ODDS` because the
    # search is repeated on every link.
    MARGIN_LOG_ODDS = 13.0
    # Attachments make every few links look the same, so most links must match, at least faintly.
    MIN_MATCHING_LINKS = 4
    MIN_MATCHING_SHARE = 0.55
    FAINT_MATCH_LOG_ODDS = 1.0
    # Links of the same parity, on one side, whose common length is discounted.
    NEIGHBOUR_WINDOW = 10
    # These bound time and memory: the links compared, the link pairs in one search, the known links
    # for each link that passes between two searches, and the sequences of interrupted tracks.
    MAX_QUERY_LINKS = 64
    MAX_LINK_PAIRS = 500_000
    LINKS_PER_SEARCH_DELAY = 200
    MAX_SEQUENCES = 8
    # Longer sequences of indistinct links will never close a loop, and are not worth storing.
    MAX_INDISTINCT_STORED_LINKS = 2000
    # Links that a lap without a slip must measure to confirm a learned length.
    MIN_CONFIRMING_SHARE = 0.6


class Mapping:
    """The chain map and its laps (`chain_map.py`, `laps.py`)."""

    # A lap while the loop's length is unknown. It also bounds the net travel that is remembered.
    NOMINAL_LAP_PITCHES = 200
    # Net travel that shows the running direction.
    DIRECTION_PITCHES = 0.5
    # A chain may have rolled back this far during an interruption. More is taken as forward travel.
    MAX_ROLLBACK_PITCHES = 8
    # Measured links from which the map stands for the whole chain.
    COMPLETE_SHARE = 0.8
    # Links over which repeatability and the recognition rate between laps are averaged.
    LEARNING_WINDOW = 40
    # A reading that is shorter by this part of its length, beyond u, may be slack. It is rejected
    # on this many consecutive passes.
    SLACK_SHARE = 0.002
    MAX_REJECTED_PASSES = 2
    # A change between two passes is significant beyond this many u plus twice `SLACK_SHARE`.
    SIGNIFICANT_CHANGE_U = 1.5
    # Loose joints: links that changed in each direction, and links that differ from the previous
    # one of their parity. A slack section changes as a whole, and stays below the second share.
    LOOSE_CHANGED_SHARE = 0.08
    LOOSE_SCATTERED_SHARE = 0.22
    # A lap that stored fewer links was mostly unidentified, and makes no link overdue.
    MIN_IDENTIFIED_SHARE = 0.2
    # The accepted probability that chance alone makes some link of the chain overdue, the bounds of
    # the miss rate assumed for it, and the factor by which that rate decays on each lap.
    FALSE_OVERDUE_PROBABILITY = 1e-3
    MISS_RATE_RANGE = 1e-3, 0.6
    MISS_RATE_DECAY = 0.9
    # Paint is usable from this log contrast on, if few contrasts are unknown and no other link
    # reaches the given share of it.
    MIN_PAINT_LOG_CONTRAST = 0.25
    MAX_UNKNOWN_CONTRAST_SHARE = 0.3
    MAX_RIVAL_CONTRAST_SHARE = 0.5
    # Bounds the proposed splices on a chain that does not match its map.
    MAX_PROPOSED_SPLICES = 20


class Breakage:
    """Detection of broken joints (`broken_joints.py`)."""

    # A distance between pins is a gap within this range: longer than any worn link, and short
    # enough for its whole pitches to be counted.
    GAP_RANGE_PITCHES = 1.13, 4.0
    # Its excess over whole pitches must exceed what wear explains: a constant, and a part per link.
    MIN_EXCESS_PITCHES = 0.07
    WEAR_PITCHES_PER_LINK = 0.045
    # A distance is a whole number of pitches down to this far below as many of the shortest links
    # in the last frames.
    SHORT_TOLERANCE_PITCHES = 0.025
    SHORTEST_LINK_FRAMES = 10
    # With noisy pins, both tolerances are at least this many sigmas of a distance.
    NOISE_SIGMAS = 4
    # Two gaps whose lengths differ by less are the same gap.
    SAME_GAP_PITCHES = 0.025
    # A gap must move this far, which one between fixed objects does not.
    MIN_GAP_TRAVEL_PITCHES = 0.08
    # Frames without a gap after which it has left the view, and after which it is forgotten. A fast
    # chain may show a gap only once a lap.
    GAP_EXIT_FRAMES = 3
    GAP_TIMEOUT_FRAMES = 5000
    MAX_GAPS = 4
    # A lone pin this close to the run's line belongs to the run.
    RUN_HALF_WIDTH_PITCHES = 0.4
    # Detections closer together than this include a bolt. Gaps are ignored while more than the
    # given share of the recent frames has such clutter.
    MIN_PIN_DISTANCE_PITCHES = 0.85
    MAX_CLUTTER_SHARE = 0.03
    CLUTTER_WINDOW = 200
    # A detector does not miss a pin by chance in this many frames.
    MIN_CONFIRMING_FRAMES = 4
    # An intact span is at most this much shorter than nominal, or longer than its neighbours imply.
    SPAN_TOLERANCE_PITCHES = 0.02, 0.04


class Elongation:
    """Estimates over many links (`survey.py`, `elongation.py`)."""

    # Errors that do not average out: of the lens, and the part of an offset chain's u that is sway.
    SYSTEMATIC_U_PCT = 0.04
    OFFSET_CHAIN_SYSTEMATIC_SHARE = 0.5
    # If more links differ between their first and last pass, the link count is wrong.
    MAX_CHANGED_SHARE = 0.15
    # Tracks no longer than one view mostly show the same links again, so only one in so many is used.
    VIEW_LINKS = 10
    MAX_SKIPPED_TRACKS = 30
