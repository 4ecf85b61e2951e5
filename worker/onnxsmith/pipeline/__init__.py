"""The stages of an optimization, a comparison and an inspection."""
