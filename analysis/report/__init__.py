"""Turn saved results into pages and files for a paper. Nothing here knows a method."""
