"""What the student is asked: prompt files and their encoding."""
