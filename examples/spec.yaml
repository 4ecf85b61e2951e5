# Find the fastest model with an SQNR of at least 30 dB, and fail if it is larger than 100 MB.
precision: auto
budget:
  min_sqnr_db: 30
require:
  max_size_mb: 100
