"""Judging a lesson: how well it taught, what it cost the old classes, and what looks wrong."""
