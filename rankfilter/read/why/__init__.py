"""Finds out why a launch failed. Rules turn its ranks' evidence into a verdict, which ``cli`` puts into words."""
