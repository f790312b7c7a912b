"""Share the run's time among its tests, so that a few that hang cannot starve the rest."""

USUAL_SECONDS = 60
RESERVED_SECONDS = 15  # Kept for each test that is still to come, and for the last one's cleaning up.


def time_limit(wanted, seconds_left, tests_to_come):
    """Return a test's limit: what it wants, unless that would take the time of later tests."""
    spare = seconds_left - RESERVED_SECONDS * (tests_to_come + 1)
    equal_share = seconds_left / (tests_to_come + 2)
    return max(1, min(wanted, max(spare, equal_share)))
