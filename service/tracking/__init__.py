"""Tracks links across frames, identifies them, and stores their readings. No I/O and no clock.

    Observation -> Odometer -> Track -> TrackAligner -> ChainMap
                   (counts)    (readings)  (link numbers)  (history of each link)

In a short view, frames have one link or none. The odometer then follows lone pins and the plates
(`move_estimator.py`), and a filter carries the scale from link to link (`scale_filter.py`).

`tracker.py` has this flow, `identity.py` its states and `parameters.py` every tuned constant.

Terms:
    station       The fixed point of the plane at which the chain's position is read.
    count         The odometer's index of a pin, and of the link from that pin to the next.
    span          A distance between two pins that are not adjacent, or that share no frame.
    track         The links of one uninterrupted count.
    link number   A link's index in the chain map: (count + offset) % link count. It changes with
                  a repair or a new link 0.
    link ID       A link's permanent identifier.
    pass          The frames in which a link crosses the view once. It gives one `Reading`.
    descriptor    A feature vector of the surface of a link's plate.
    parity        Whether a link is even or odd. Inner and outer links alternate with it.
    view position A position along the run, in pitches from the station. A bin is a range of them.
    u             The half-width of a 95 % interval.
"""
