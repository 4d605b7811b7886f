"""What is added to the scores."""
