"""Webhooks: their registration, the outbox of deliveries, and the sender."""
