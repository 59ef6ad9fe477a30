"""Translations between other frameworks and this package. Importing one imports its framework."""
