"""Run notebooks from the command line and report on them. Nothing here knows a method."""
