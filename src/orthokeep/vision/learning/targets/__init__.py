"""What a lesson is to learn: its images, their labels, and the old model's answers."""
