"""Loading, inspecting and saving models."""
