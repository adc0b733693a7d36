"""What `lanewise explain` and `lanewise profile` work on, and what they print."""
