"""The job life cycle: submission, queuing, status transitions, queries and deletion."""
