"""Checks, errors and small helpers that know nothing of experts or formats."""
