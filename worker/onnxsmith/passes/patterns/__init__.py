"""Pattern matchers that several rules share."""
