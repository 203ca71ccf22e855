"""What the student is asked: prompts, their encoding, and the grading of responses."""
