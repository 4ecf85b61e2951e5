"""Analysis of where a rewrite must be bit-exact because a consumer amplifies rounding."""
