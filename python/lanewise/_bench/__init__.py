"""`lanewise bench`: this machine's speed and answers, for a report. This needs no torch."""
