"""What the methods return: draws, their summaries, export and storage."""
