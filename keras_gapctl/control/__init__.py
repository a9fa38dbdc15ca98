"""What both controllers do to a run. Nothing here knows `fit`."""
