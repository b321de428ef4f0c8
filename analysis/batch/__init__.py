"""Run notebooks from the command line. Nothing here knows a method."""
